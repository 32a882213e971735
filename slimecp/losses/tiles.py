"""One pass over a rank's logits, a tile of tokens x vocabulary at a time. head.py states the formulas."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Terms(NamedTuple):
    """Per token. The product's gradient is p (offset + slope log2 p), plus `at_target` in the target's column."""

    normalizer: Tensor
    offset: Tensor
    slope: Tensor | None
    at_target: Tensor


class Tiles(ABC):
    """`weight` has no padding, and `targets` count from its first row. `scale` turns a product into z."""

    _buffer: Tensor
    peaks: Tensor | None = None  # if set, each row's entry rises to the largest z that a pass has seen

    def __init__(self, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, tile: tuple[int, int]) -> None:
        self._hidden, self._weight, self._targets, self._scale, self._tile = hidden, weight, targets, scale, tile
        self.rows, self.columns = _cut(len(hidden), tile[0]), _cut(len(weight), tile[1])
        self._allocate(min(tile[0], len(hidden)) * min(tile[1], len(weight)))

    @abstractmethod
    def summaries(self, rows: slice) -> Tensor:
        """[3, tiles, rows]: logsumexp(z), Σ p z and z[y] within each tile. z[y] is 0 where y is not."""

    @abstractmethod
    def gradients(self, rows: slice, terms: Terms) -> Iterator[Tensor]:
        """The gradient of each tile's product, valid until the next one."""

    @abstractmethod
    def _allocate(self, size: int) -> None:
        """Sets `_buffer`, in the model's dtype, which every product is written to."""

    def _products(self, rows: slice) -> Iterator[Tensor]:
        hidden = self._hidden[rows]
        for columns in self.columns:
            weight = self._weight[columns]
            product = torch.mm(hidden, weight.T, out=self._buffer[: len(hidden) * len(weight)].view(len(hidden), -1))
            if self.peaks is not None:
                self.peaks[rows].clamp_(min=product.amax(1).float() * self._scale)
            yield product


class FusedTiles(Tiles):
    """A Triton kernel reads each tile once, and in backward overwrites it."""

    def summaries(self, rows: slice) -> Tensor:
        from slimecp.ops.kernels.head import summarise_tile

        summaries = self._hidden.new_empty(len(self.columns), 3, rows.stop - rows.start, dtype=torch.float32)
        for columns, product, summary in zip(self.columns, self._products(rows), summaries, strict=True):
            summarise_tile(product, self._targets[rows], columns.start, self._scale, summary)
        return summaries.transpose(0, 1)

    def gradients(self, rows: slice, terms: Terms) -> Iterator[Tensor]:
        from slimecp.ops.kernels.head import differentiate_tile

        table = torch.stack([torch.zeros_like(terms.offset[rows]) if x is None else x[rows] for x in terms], dim=1)
        for columns, product in zip(self.columns, self._products(rows), strict=True):
            differentiate_tile(product, self._targets[rows], columns.start, self._scale, table)
            yield product

    def _allocate(self, size: int) -> None:
        self._buffer = self._hidden.new_empty(size)


class TorchTiles(Tiles):
    """Several passes over two float32 buffers. The product lies in the first under float32, else in the second."""

    def summaries(self, rows: slice) -> Tensor:
        target_columns, here = self._locate(rows)
        shifts, totals, weighted, targets = here.new_empty(4, *here.shape, dtype=torch.float32)
        for index, product in enumerate(self._products(rows)):
            first, second = self._scratch_like(product)
            targets[index] = product.gather(1, target_columns[index])
            shift = shifts[index].copy_(product.amax(1, keepdim=True)).mul_(-self._scale)
            shifted = torch.add(shift, product, alpha=self._scale, out=first)
            exponentials = torch.exp2(shifted, out=second)
            torch.sum(exponentials, 1, keepdim=True, out=totals[index])
            torch.sum(exponentials.mul_(shifted), 1, keepdim=True, out=weighted[index])
        return torch.stack([totals.log2() - shifts, weighted / totals - shifts, targets * here * self._scale])[..., 0]

    def gradients(self, rows: slice, terms: Terms) -> Iterator[Tensor]:
        target_columns, here = self._locate(rows)
        shift, offset = -terms.normalizer[rows, None], terms.offset[rows, None]
        d_targets = terms.at_target[rows, None] * here
        for index, product in enumerate(self._products(rows)):
            first, second = self._scratch_like(product)
            log_p = torch.add(shift, product, alpha=self._scale, out=first)
            factor = (
                offset if terms.slope is None else torch.addcmul(offset, log_p, terms.slope[rows, None], out=second)
            )
            yield product.copy_(log_p.exp2_().mul_(factor).scatter_add_(1, target_columns[index], d_targets[index]))

    def _allocate(self, size: int) -> None:
        dtype = self._hidden.dtype
        self._scratch = [self._hidden.new_empty(size, dtype=torch.float32) for _ in range(2)]
        self._buffer = self._scratch[0 if dtype == torch.float32 else 1].view(dtype)

    def _scratch_like(self, product: Tensor) -> list[Tensor]:
        return [buffer[: product.numel()].view(product.shape) for buffer in self._scratch]

    def _locate(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Each target's column within each tile, and whether it is in that tile at all: [tiles, rows, 1]."""
        starts = torch.arange(0, len(self._weight), self._tile[1], device=self._hidden.device)[:, None, None]
        columns = self._targets[rows, None] - starts
        here = (columns >= 0) & (columns < (len(self._weight) - starts).clamp(max=self._tile[1]))
        return columns * here, here


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
