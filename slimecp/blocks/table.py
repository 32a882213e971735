"""The vocabulary of weight tables: which rectangle of which Hugging Face tensor a rank's parameter holds.

Every tensor is treated as a matrix (see `matrix_shape`), so one description serves loading, export, weight sync
and checkpoints, in both directions.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum


class Split(Enum):
    NONE = "replicated"
    ROWS = "rows over tensor-parallel ranks"
    COLUMNS = "columns over tensor-parallel ranks"
    EXPERTS = "rows over expert-parallel ranks"


class Part(Enum):
    """Of a model, in the order in which a sample passes them."""

    TOWER = "vision tower"
    EMBEDDING = "embedding"
    LAYERS = "layers"
    HEAD = "final norm and output"
    DRAFT = "draft head"

    @property
    def precedes_layers(self) -> bool:
        """The first pipeline stage then holds it. The last holds what follows them."""
        return self in (Part.TOWER, Part.EMBEDDING)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The last axis gives the columns; a vector is one column."""
    return (shape[0], 1) if len(shape) == 1 else (math.prod(shape[:-1]), shape[-1])


@dataclass(frozen=True)
class HfTensor:
    name: str  # as in a text-only checkpoint with separate experts
    shape: tuple[int, ...]

    def rows(self, start: int = 0, count: int | None = None) -> "Rows":
        return Rows(self, start, matrix_shape(self.shape)[0] if count is None else count)


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a tensor. Rows past its end are padding, which exists only in the parameter."""

    tensor: HfTensor
    start: int
    count: int


@dataclass(frozen=True)
class Block:
    """A rectangle that a Hugging Face tensor and a rank's parameter have in common."""

    tensor: HfTensor
    row: int
    column: int
    height: int
    width: int
    local_row: int  # it starts at the parameter's first column

    @property
    def in_tensor(self) -> tuple[slice, slice]:
        return slice(self.row, self.row + self.height), slice(self.column, self.column + self.width)

    @property
    def in_parameter(self) -> slice:
        return slice(self.local_row, self.local_row + self.height)


@dataclass(frozen=True)
class Entry:
    """One parameter. Each of its `parts` is cut evenly between the ranks, and a rank stacks its cuts in order."""

    parameter: str  # relative to its layer, if it has one
    split: Split
    parts: tuple[tuple[Rows, ...], ...]
    layer: int | None = None
    float32: bool = False  # kept in float32 whatever the training dtype
    part: Part = Part.LAYERS  # only those have a `layer`
    constant: bool = False  # no gradient reaches it. It is loaded, saved and sent as a frozen parameter is
    adaptable: bool = False  # LoRA may adapt it although ranks do not split it
    adapted_unasked: bool = True  # else `all-linear` leaves it out, and LoRA adapts it only by name

    @classmethod
    def stacking(cls, parameter: str, split: Split, *tensors: HfTensor, float32: bool = False) -> "Entry":
        return cls(parameter, split, tuple((tensor.rows(),) for tensor in tensors), float32=float32)

    @property
    def tensors(self) -> list[HfTensor]:
        return list(dict.fromkeys(rows.tensor for part in self.parts for rows in part))

    def local_shape(self, ranks: int) -> tuple[int, int]:
        """The matrix shape of the parameter when it is split between `ranks`."""
        height = sum(rows.count for part in self.parts for rows in part)
        width = matrix_shape(self.parts[0][0].tensor.shape)[1]
        return (height, width // ranks) if self.split is Split.COLUMNS else (height // ranks, width)

    def blocks(self, rank: int, ranks: int) -> Iterator[Block]:
        width = self.local_shape(ranks)[1]
        by_columns = self.split is Split.COLUMNS
        local_row = 0
        for part in self.parts:
            for rows in part if by_columns else _even_cut(part, rank, ranks):
                height = min(rows.count, matrix_shape(rows.tensor.shape)[0] - rows.start)
                if height > 0:
                    yield Block(rows.tensor, rows.start, rank * width if by_columns else 0, height, width, local_row)
                local_row += rows.count


def _even_cut(part: tuple[Rows, ...], rank: int, ranks: int) -> Iterator[Rows]:
    share = sum(rows.count for rows in part) // ranks
    offset = 0
    for rows in part:
        start, stop = max(offset, rank * share), min(offset + rows.count, (rank + 1) * share)
        if start < stop:
            yield replace(rows, start=rows.start + start - offset, count=stop - start)
        offset += rows.count


def table_tensors(table: Iterable[Entry]) -> dict[str, HfTensor]:
    return {tensor.name: tensor for entry in table for tensor in entry.tensors}


def same_name(prefix: str, name: str, split: Split, *shape: int, float32: bool = False) -> Entry:
    """A parameter that is one tensor, under the same name."""
    return Entry.stacking(name, split, HfTensor(prefix + name, shape), float32=float32)


def whole_projection(prefix: str, name: str, outputs: int, inputs: int) -> Entry:
    """Of a `models.linear.WholeLinear`."""
    return replace(same_name(prefix, name, Split.NONE, outputs, inputs), adaptable=True)
