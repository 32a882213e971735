"""A GPU without memory: tensors on torch's meta device have shapes but no data, and their live bytes are counted.

Host tensors stay real, so what the trainer keeps on the host is not counted, just as on a GPU.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

META = torch.device("meta")
_BLOCK = 512  # CUDA's allocator rounds every request up to this
_UNTOUCHED = 1 << 18  # host tensors with more elements only hold weights and optimizer state, and are never read
_PRODUCTS = {aten.mm: 0, aten._grouped_mm: 0, aten.addmm: 1, aten.addmm_: 1}  # where the factors stand


class CountingDevice(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = self.largest = self.exchanged = self.flops = 0
        self._sizes: dict[int, int] = {}

    def reset_peak(self) -> None:
        self.peak, self.largest = self.live, 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "c10d" and (tensors := _meta_tensors(args)):
            self.exchanged += min(tensor.nbytes for tensor in tensors)  # this rank's own share
            work = FakeWork().boxed()  # collectives work in place, so they allocate nothing
            return work if len(operator._schema.returns) == 1 else (args[0], work)
        if operator is aten._local_scalar_dense.default and args[0].is_meta:
            return 1
        if operator is aten.copy_.default and not args[0].is_meta and args[1].is_meta:
            return args[0]
        if operator is aten._to_copy.default and args[0].is_meta and kwargs.get("device", META) != META:
            return _on_host(args[0].shape, kwargs.get("dtype") or args[0].dtype)
        if operator is aten.zeros.default and kwargs.get("device") != META:
            return _on_host(torch.Size(args[0]), kwargs.get("dtype"))
        result = operator(*args, **kwargs)
        if operator.overloadpacket in _PRODUCTS and result.is_meta:
            left, right = args[_PRODUCTS[operator.overloadpacket] :][:2]
            self.flops += 2 * left.numel() * right.shape[-1]
        self._count(result)
        return result

    def _count(self, result: Any) -> None:
        for tensor in _meta_tensors(result):
            storage = tensor.untyped_storage()
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = size = -(-storage.nbytes() // _BLOCK) * _BLOCK
                self.live += size
                self.largest = max(self.largest, size)
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.live)

    def _free(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


def _meta_tensors(tree: Any) -> list[Tensor]:
    leaves = (tree,) if isinstance(tree, Tensor) else tree_leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_meta]


def _on_host(shape: torch.Size, dtype: torch.dtype | None) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    return tensor if shape.numel() > _UNTOUCHED else tensor.zero_()
