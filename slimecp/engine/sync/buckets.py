"""Named tensors packed into byte buffers, in the form that SGLang calls a flattened bucket."""

import base64
import contextlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from slimecp.blocks.fp8 import SCALE_SUFFIX
from slimecp.errors import JobError
from slimecp.ops.fp8 import CODES

# Places among the arguments of torch's rebuild_cuda_tensor.
_IPC_DEVICE_ARGUMENT = 6
_IPC_COUNTER_ARGUMENTS = slice(11, 13)
_JOINS_THE_LAST = ".kv_a_proj_with_mqa.weight"  # the weight table has it right after q_a_proj


@dataclass(frozen=True)
class IpcHandle:
    """Unpickles as the same GPU memory. It names the GPU by UUID, as the engine numbers its GPUs differently."""

    rebuild: Callable[..., Tensor]
    arguments: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "IpcHandle":
        """torch keeps the memory from other uses until the handle has been opened and dropped, or released."""
        torch.cuda.current_stream(tensor.device).synchronize()
        rebuild, arguments = reduce_tensor(tensor)
        gpu = str(torch.cuda.get_device_properties(tensor.device).uuid)
        return cls(rebuild, (*arguments[:_IPC_DEVICE_ARGUMENT], gpu, *arguments[_IPC_DEVICE_ARGUMENT + 1 :]))

    def release(self) -> None:
        """Does what the reader does when it drops the handle."""
        torch.UntypedStorage._release_ipc_counter_cuda(*self.arguments[_IPC_COUNTER_ARGUMENTS])

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return self.rebuild, self.arguments


def take_back(handles: list[IpcHandle]) -> None:
    """Frees the memory of handles whose tensors are gone here, whether or not their readers lived to drop them."""
    if not handles:
        return
    # A second release would wrap a count around and keep its memory for good. Once that is freed, no one reads it.
    torch.cuda.ipc_collect()
    while handles:
        handles.pop().release()
    torch.cuda.ipc_collect()


@dataclass(frozen=True)
class Bucket:
    tensors: list[tuple[str, Tensor]]  # in an order in which every tensor is aligned without padding

    def pack(self, device: torch.device) -> Tensor:
        return torch.cat([tensor.detach().to(device).reshape(-1).view(torch.uint8) for _, tensor in self.tensors])

    def description(self) -> dict[str, Any]:
        """What an engine needs to know to receive the packed buffer by broadcast."""
        return {
            "names": [name for name, _ in self.tensors],
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in self.tensors],
            "shapes": [list(tensor.shape) for _, tensor in self.tensors],
        }

    def serialize(self, buffer: Tensor | IpcHandle) -> str:
        """The payload for one engine rank: a handle to the packed buffer on a GPU, or a copy of it on a CPU."""
        if isinstance(buffer, Tensor) and buffer.is_cuda:
            buffer = IpcHandle.of(buffer)
        content = {"flattened_tensor": buffer, "metadata": self._entries()}
        # Megatron swaps in a loader of its own for a CPU's tensors, and SGLang admits only torch's. Up to protocol 3,
        # a pickle spells a name out as two lines.
        loader = torch.storage._load_from_bytes
        named = f"{loader.__module__}\n{loader.__qualname__}\n".encode()
        payload = pickle.dumps(content, protocol=3).replace(named, b"torch.storage\n_load_from_bytes\n", 1)
        return base64.b64encode(payload).decode()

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
    """A tensor above `limit` bytes gets a bucket of its own.

    FP8 scales stay behind their codes, in one bucket: SGLang drops fused experts' otherwise, and reports success.
    It does the same to either of latent attention's two narrowing projections, which it holds as one matrix.
    """
    held: list[tuple[str, Tensor]] = []
    size = 0

    def bucket() -> Bucket:
        # Codes come in whole blocks, so they leave what follows aligned.
        return Bucket(sorted(held, key=lambda item: (item[1].dtype != CODES, -item[1].element_size())))

    for name, tensor in weights:
        if name.endswith(SCALE_SUFFIX):
            if not (held and held[-1][0] + SCALE_SUFFIX == name and held[-1][1].dtype == CODES):
                raise JobError(f"the weight sync has {name} without FP8 codes before it, which an engine would misread")
        elif held and size + tensor.nbytes > limit and not name.endswith(_JOINS_THE_LAST):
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
