"""Page-locked host memory, which a GPU reads and writes at the bus's speed and without blocking the host.

torch's pinned allocator rounds every size up to a power of two, which would cost up to twice a model's size, and keeps
what is freed. So the memory is mapped at its exact size and then registered with CUDA.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from slimecp.errors import JobError

_ALIGNMENT = 256  # bytes
_PORTABLE = 1  # cudaHostRegisterPortable


def host_zeros_like(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    """Pinned if `tensors` are on a GPU. The memory goes back to the system with the last of the results."""
    if any(tensor.is_cuda for tensor in tensors):
        return pinned_zeros([(tensor.shape, dtype or tensor.dtype) for tensor in tensors])
    return [torch.zeros(tensor.shape, dtype=dtype or tensor.dtype, device="cpu") for tensor in tensors]


def pinned_zeros(kinds: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[Tensor]:
    """One tensor for each shape and dtype, all in one allocation."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
    starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
    memory = np.frombuffer(mmap.mmap(-1, max(starts[-1], 1), flags=mmap.MAP_PRIVATE), np.uint8)
    runtime, address = torch.cuda.cudart(), memory.ctypes.data
    if status := int(runtime.cudaHostRegister(address, memory.nbytes, _PORTABLE)):
        raise JobError(
            f"cannot pin {memory.nbytes / 2**30:.1f} GiB of host memory (CUDA error {status}); "
            "`slimecp plan` shows how much the job keeps on the host"
        )
    weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
    # Each gets a storage of its own, so that saving one does not save them all.
    return [
        torch.from_numpy(memory[start : start + size]).view(dtype).view(tuple(shape))
        if size
        else torch.empty(shape, dtype=dtype)
        for (shape, dtype), start, size in zip(kinds, starts, sizes, strict=False)
    ]


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Queues all the copies, then waits once."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
    wait_for_copies([*targets, *sources])


def wait_for_copies(tensors: Sequence[Tensor]) -> None:
    """The host may read, change or free its side of a non-blocking copy only after this."""
    if any(tensor.is_cuda for tensor in tensors):
        torch.cuda.current_stream().synchronize()


def copies_on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = host_zeros_like(tensors)
    copy_all(copies, tensors)
    return copies
