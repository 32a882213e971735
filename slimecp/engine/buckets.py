"""Named tensors packed into byte buffers, in the form that SGLang calls a flattened bucket."""

import base64
import contextlib
import io
import os
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

_IPC_DEVICE_ARGUMENT = 6  # of torch's rebuild_cuda_tensor


def _load_from_bytes(data: bytes) -> Any:
    """Pickled by name only, under that of torch's own loader."""
    return torch.load(io.BytesIO(data), weights_only=True)


_load_from_bytes.__module__ = "torch.storage"


@dataclass(frozen=True)
class Bucket:
    tensors: list[tuple[str, Tensor]]  # widest dtype first, so that every tensor is aligned without padding

    def pack(self, device: torch.device) -> Tensor:
        buffer = torch.empty(sum(tensor.nbytes for _, tensor in self.tensors), dtype=torch.uint8, device=device)
        for (_, tensor), entry in zip(self.tensors, self._entries(), strict=True):
            buffer[entry.start_idx : entry.end_idx].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        return buffer

    def description(self) -> dict[str, Any]:
        """What an engine needs to know to receive the packed buffer by broadcast."""
        return {
            "names": [name for name, _ in self.tensors],
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in self.tensors],
            "shapes": [list(tensor.shape) for _, tensor in self.tensors],
        }

    def serialize(self, buffer: Tensor) -> str:
        """The payload for one engine rank: a handle to the packed buffer on a GPU, or a copy of it on a CPU."""
        content = {"flattened_tensor": _IpcHandle(buffer) if buffer.is_cuda else buffer, "metadata": self._entries()}
        # Megatron swaps in a loader of its own, which the pickle would then name and SGLang would refuse.
        with mock.patch.object(torch.storage, "_load_from_bytes", _load_from_bytes):
            return base64.b64encode(pickle.dumps(content)).decode()

    def _entries(self) -> list[SimpleNamespace]:
        # SGLang reads these by attribute, which spares the trainer from importing it.
        entries, start = [], 0
        for name, tensor in self.tensors:
            size = tensor.nbytes
            span = {"start_idx": start, "end_idx": start + size, "numel": size}
            entries.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **span))
            start += size
        return entries


def into_buckets(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[Bucket]:
    """A tensor above `limit` bytes gets a bucket of its own."""
    held: list[tuple[str, Tensor]] = []
    size = 0

    def bucket() -> Bucket:
        return Bucket(sorted(held, key=lambda item: -item[1].element_size()))

    for name, tensor in weights:
        if held and size + tensor.nbytes > limit:
            yield bucket()
            held, size = [], 0
        held.append((name, tensor))
        size += tensor.nbytes
    if held:
        yield bucket()


@contextlib.contextmanager
def shareable_allocations() -> Iterator[None]:
    """Turns off expandable segments, as sharing one takes a system call that containers usually forbid."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    if "expandable_segments:True" not in settings or not torch.cuda.is_initialized():
        yield
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


class _IpcHandle:
    """Unpickles as the same GPU memory. It names the GPU by UUID, as the engine numbers its GPUs differently."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        torch.cuda.synchronize(self._tensor.device)
        rebuild, arguments = reduce_tensor(self._tensor)
        gpu = str(torch.cuda.get_device_properties(self._tensor.device).uuid)
        return rebuild, (*arguments[:_IPC_DEVICE_ARGUMENT], gpu, *arguments[_IPC_DEVICE_ARGUMENT + 1 :])
