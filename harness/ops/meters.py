"""Counters of what the ops save, allocate and send."""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass
class Saved:
    storages: dict = field(default_factory=dict)

    @property
    def total(self):
        return sum(self.storages.values())


@contextmanager
def saved_bytes():
    """Counts each storage that autograd saves once."""
    saved = Saved()

    def pack(tensor):
        saved.storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved


class Dispatches(TorchDispatchMode):
    """Watches every torch operator: the memory it allocates, the data it computes on, and the collectives."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = self.largest = 0  # bytes allocated inside
        self.computed = []  # (operator, its largest tensor's shape), without views and allocations
        self.collectives = []  # (operator, dtype, bytes of its largest tensor)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        inputs, outputs = ([x for x in tree_leaves(t) if torch.is_tensor(x)] for t in ((args, kwargs), result))
        known = {x.untyped_storage()._cdata for x in inputs}
        for storage in (x.untyped_storage() for x in outputs):
            if storage._cdata not in known:
                known.add(storage._cdata)
                self._allocate(storage)
        if inputs + outputs:
            name, biggest = operator.overloadpacket.__name__, max(inputs + outputs, key=torch.numel)
            if operator.namespace == "c10d":
                self.collectives.append((name, biggest.dtype, biggest.nbytes))
            elif operator.namespace == "aten" and not operator.is_view and "empty" not in name:
                self.computed.append((name, tuple(biggest.shape)))
        return result

    def bytes_sent(self, ranks):
        """By one rank: all-gather, reduce-scatter and all-to-all each move all but its own share of the whole."""
        return (
            sum(size * (2 if "allreduce" in name else 1) for name, _, size in self.collectives) * (ranks - 1) // ranks
        )

    def _allocate(self, storage):
        size = storage.nbytes()
        self.live += size
        self.peak, self.largest = max(self.peak, self.live), max(self.largest, size)
        weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.live -= size
