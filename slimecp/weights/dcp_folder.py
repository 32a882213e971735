"""Finds tensors inside a distributed checkpoint (PyTorch's DCP, Megatron's `torch_dist`). Reads `.metadata` only.

That file is a pickle. It is read as plain data, importing and calling nothing that it names, so a checkpoint cannot
run code, and it does not matter which versions of torch and Megatron wrote it.
"""

import functools
import itertools
import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slimecp.blocks.table import matrix_shape
from slimecp.errors import UsageError

METADATA_FILE = ".metadata"
_TRAINABLE_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Chunk:
    """A box of a stored tensor, written by `torch.save` into a byte range of a file."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    path: Path
    offset: int
    size: int


@dataclass(frozen=True)
class Tile:
    """A rectangle that a chunk and a matrix have in common."""

    chunk: Chunk
    leading: tuple[int, ...]  # picks the matrix out of the chunk
    chunk_row: int
    row: int
    column: int
    height: int
    width: int


class ChunkedTensor:
    def __init__(self, dtype: str, shape: tuple[int, ...], chunks: Sequence[Chunk]) -> None:
        self.dtype, self.shape, self._chunks = dtype, shape, chunks
        self._by_leading: dict[int, dict[tuple[int, ...], list[Chunk]]] = {}

    @classmethod
    def joining(cls, pieces: Sequence["ChunkedTensor"]) -> "ChunkedTensor":
        """Along their first axis."""
        *tops, height = itertools.accumulate((piece.shape[0] for piece in pieces), initial=0)
        moved = (
            replace(chunk, corner=(top + chunk.corner[0], *chunk.corner[1:]))
            for piece, top in zip(pieces, tops, strict=True)
            for chunk in piece._chunks
        )
        return cls(pieces[0].dtype, (height, *pieces[0].shape[1:]), list(moved))

    def tiles(self, count: int, start: int = 0, row: int = 0, leading: tuple[int, ...] = ()) -> Iterator[Tile]:
        """Where `count` rows of `self[leading]` lie, from `start` on, as the rows of a matrix from `row` on."""
        axis = len(leading)
        for chunk in self._chunks_at(leading):
            height, width = matrix_shape(chunk.shape[axis:])
            top, column = chunk.corner[axis], chunk.corner[-1] if len(self.shape) > axis + 1 else 0
            first, stop = max(top, start), min(top + height, start + count)
            if first < stop:
                inside = tuple(index - corner for index, corner in zip(leading, chunk.corner, strict=False))
                yield Tile(chunk, inside, first - top, row + first - start, column, stop - first, width)

    def mismatch(self, shape: tuple[int, ...]) -> str | None:
        if self.dtype not in _TRAINABLE_DTYPES:
            return f"has dtype {self.dtype}; quantised checkpoints cannot be trained"
        if self.shape != shape:
            return f"has shape {list(self.shape)}, not {list(shape)}"
        return None if self._is_whole else "is stored only in part"

    @functools.cached_property
    def _is_whole(self) -> bool:
        return sum(math.prod(chunk.shape) for chunk in self._chunks) == math.prod(self.shape)

    def _chunks_at(self, leading: tuple[int, ...]) -> list[Chunk]:
        """Indexed, because stacked layers of stacked experts make tens of thousands of chunks."""
        axes = len(leading)
        if axes not in self._by_leading:
            self._by_leading[axes] = defaultdict(list)
            for chunk in self._chunks:
                spans = (range(chunk.corner[axis], chunk.corner[axis] + chunk.shape[axis]) for axis in range(axes))
                for index in itertools.product(*spans):
                    self._by_leading[axes][index].append(chunk)
        return self._by_leading[axes][leading]


def read_metadata(folder: Path) -> dict[str, ChunkedTensor]:
    """Every tensor of the checkpoint, by key. Pickled objects (random state, `_extra_state`) are left out."""
    try:
        with (folder / METADATA_FILE).open("rb") as file:
            return _tensors(folder, _DataUnpickler(file).load().state)
    except Exception as error:  # a broken pickle can raise nearly anything
        raise UsageError(f"the checkpoint {folder} is damaged: cannot read {METADATA_FILE} ({error})") from None


def check_files(folder: Path, tiles: Iterable[Tile]) -> None:
    """Refuses a checkpoint that was copied only in part."""
    needed: dict[Path, int] = defaultdict(int)
    for tile in tiles:
        needed[tile.chunk.path] = max(needed[tile.chunk.path], tile.chunk.offset + tile.chunk.size)
    for path, size in sorted(needed.items()):
        if not path.is_file():
            raise UsageError(f"the checkpoint {folder} is damaged: {path.name} is missing")
        if (found := path.stat().st_size) < size:
            raise UsageError(f"the checkpoint {folder} is damaged: {path.name} has {found} of at least {size} bytes")


def _tensors(folder: Path, metadata: dict[str, Any]) -> dict[str, ChunkedTensor]:
    path_of = functools.cache(folder.joinpath)
    places = {
        (index.state["fqn"], index.state.get("offset")): place.state
        for index, place in metadata["storage_data"].items()
    }

    def chunks(key: str, boxes: list[_Record]) -> Iterator[Chunk]:
        for box in boxes:
            corner, shape = box.state["offsets"], box.state["sizes"]
            if all(shape):
                place = places[key, corner]
                yield Chunk(corner, shape, path_of(place["relative_path"]), place["offset"], place["length"])

    return {
        key: ChunkedTensor(item["properties"].state[0], item["size"], list(chunks(key, item["chunks"])))
        for key, record in metadata["state_dict_metadata"].items()
        if (item := record.state) and "chunks" in item
    }


class _Record:
    """Stands for an object of any class, and keeps only its pickled state."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":
            return tuple if name == "Size" else name  # the others are dtypes
        return _Record
