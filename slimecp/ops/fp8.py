"""The block-FP8 quantiser. Syncs, exports, engines at start and quantisation-aware training all use this one."""

from collections.abc import Iterator
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from slimecp.ops.backend import resolve_backend

BLOCK = 128
CODES = torch.float8_e4m3fn
LARGEST_CODE = 448.0
_BAND = 1 << 24  # values that torch holds in float32 at a time

type Scales = Literal["float32", "bfloat16", "power_of_two"]  # the values that a scale may take; it is held in float32


def least_magnitude(kind: Scales) -> float:
    """Stands in for a block's largest magnitude, so that zeros get a scale too. For powers of two it is DeepGEMM's."""
    return 1e-4 if kind == "power_of_two" else 1e-12


def quantise(matrix: Tensor, kind: Scales = "float32", backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Codes [N, K] and scales [ceil(N / 128), ceil(K / 128)]. Both back ends give the same bits."""
    height, width = matrix.shape
    codes = torch.empty((height, width), dtype=CODES, device=matrix.device)
    scales = torch.empty((-(-height // BLOCK), -(-width // BLOCK)), dtype=torch.float32, device=matrix.device)
    if resolve_backend(backend, matrix.device) != "torch":
        from slimecp.ops.kernels.fp8 import quantise_blocks

        quantise_blocks(matrix.contiguous(), codes, scales, least_magnitude(kind), kind)
        return codes, scales
    for rows, block_rows in bands(matrix):
        blocks = _as_blocks(matrix[rows])
        scales[block_rows] = _scales(blocks.abs().amax((1, 3)), kind)
        quotients = (blocks / scales[block_rows, None, :, None]).clamp_(-LARGEST_CODE, LARGEST_CODE)
        _from_blocks(quotients, codes[rows])
    return codes, scales


def dequantise(codes: Tensor, scales: Tensor, out: Tensor) -> Tensor:
    """Multiplies in float32, and rounds to the dtype of `out` once."""
    for rows, block_rows in bands(codes):
        _from_blocks(_as_blocks(codes[rows]).mul_(scales[block_rows, None, :, None]), out[rows])
    return out


def pack_exponents(scales: Tensor, ranks: int = 1) -> Tensor:
    """Powers of two [..., N / 128, K / 128] as DeepGEMM keeps them on Blackwell: int32, with a row for each of N.

    An int32 holds four blocks' exponents. An engine cuts the columns evenly between its `ranks`, so each rank's share
    is padded and packed by itself.
    """
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8).unflatten(-1, (ranks, -1))
    packed = F.pad(exponents, (0, -exponents.shape[-1] % 4)).reshape(-1).view(torch.int32)
    return packed.view(*scales.shape[:-1], -1).repeat_interleave(BLOCK, -2)


def bands(matrix: Tensor) -> Iterator[tuple[slice, slice]]:
    """Runs of whole blocks' rows, small enough to copy: in the matrix, and in its scales."""
    step = max(1, _BAND // (BLOCK * matrix.shape[1]))
    for first in range(0, -(-len(matrix) // BLOCK), step):
        yield slice(first * BLOCK, (first + step) * BLOCK), slice(first, first + step)


def _scales(largest: Tensor, kind: Scales) -> Tensor:
    # A GPU would multiply by the reciprocal of a plain number, which rounds differently.
    exact = largest.clamp(min=least_magnitude(kind)) / largest.new_full((), LARGEST_CODE)
    if kind == "power_of_two":
        return ((exact.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return exact.to(getattr(torch, kind)).float()


def _as_blocks(matrix: Tensor) -> Tensor:
    """In float32, padded with zeros: [N / 128, 128, K / 128, 128]."""
    wide, padding = matrix.float(), (0, -matrix.shape[1] % BLOCK, 0, -matrix.shape[0] % BLOCK)
    return (F.pad(wide, padding) if any(padding) else wide).unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))


def _from_blocks(blocks: Tensor, out: Tensor) -> None:
    out.copy_(blocks.flatten(2).flatten(0, 1)[: out.shape[0], : out.shape[1]])
