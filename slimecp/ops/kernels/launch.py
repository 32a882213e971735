"""Runs a kernel: compiled on a GPU, interpreted on a CPU, and not at all on tensors without data."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from slimecp.ops.backend import is_traced
from slimecp.ops.kernels.binaries import Binaries


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for sm_90
    multiprocessors: int


# Without a GPU, work is divided as for this card, so that tests and memory traces see a real plan.
H100 = Card(90, 132)
_RESIDENT_WARPS = 32  # on a multiprocessor, enough to hide the wait for memory
_BINARIES: dict[Any, Binaries] = {}


def card_of(tensor: Tensor) -> Card:
    return _real_card(tensor.device) if tensor.is_cuda and not is_traced(tensor) else H100


@cache
def _real_card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """The first argument must be a tensor: it decides where the kernel runs."""
    first = args[0]
    if is_traced(first) or 0 in grid:
        return
    if not first.is_cuda:
        from slimecp.ops.kernels.interpreter import interpret

        interpret(kernel, grid, args, constants)
        return
    binaries = _BINARIES.get(kernel.fn) or _BINARIES.setdefault(kernel.fn, Binaries(kernel))
    if (device := first.get_device()) == torch.cuda.current_device():
        binaries.launch(device, grid, args, constants)
    else:
        with torch.cuda.device(device):
            binaries.launch(device, grid, args, constants)


def summing_programs(x: Tensor, tiles: int, warps: int) -> int:
    """For a kernel whose programs take turns over the tiles and each write a row of partial sums."""
    return min(tiles, card_of(x).multiprocessors * _RESIDENT_WARPS // warps)


def cdiv(count: int, size: int) -> int:
    """Triton's own takes microseconds, which add up over a micro-batch's launches."""
    return -(-count // size)


def dense_rows(x: Tensor) -> Tensor:
    """x with each token's elements contiguous. A slice of a fused projection already is, and is not copied."""
    if x.is_contiguous():
        return x
    shape, strides, expected = x.shape, x.stride(), 1
    for axis in range(len(shape) - 1, 0, -1):
        if shape[axis] != 1 and strides[axis] != expected:
            return x.contiguous()
        expected *= shape[axis]
    return x


def tile_size(size: int) -> int:
    """The power of two that covers `size`, and at least the 16 that a tensor-core product needs."""
    return max(16, 1 << (size - 1).bit_length())
