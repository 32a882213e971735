"""Lets one process play one rank of a large job. Every collective becomes a local copy of the right size.

The copies replace c10d's own operators, so they catch a collective however it is called, and cost other operators
nothing. Reductions in place and broadcasts do nothing. It cannot be undone: use a process of its own.
"""

import warnings
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore

received: Counter[str] = Counter()  # bytes that would have reached this rank, by the description of the process group

_library = torch.library.Library("c10d", "IMPL")


def become(rank: int, world_size: int, device: str) -> None:
    backend = "cpu:fake,cuda:fake" if device == "cuda" else "cpu:fake"
    dist.init_process_group(backend, store=FakeStore(), rank=rank, world_size=world_size)
    new_group = dist.new_group
    # Megatron asks for gloo and NCCL groups by name.
    dist.new_group = lambda ranks=None, *_, group_desc=None, **__: new_group(ranks, group_desc=group_desc)
    operators = {
        "_allgather_base_": lambda out, source, group, *_: (out, _exchange([out], [source], group)),
        "_reduce_scatter_base_": lambda out, source, group, *_: (out, _exchange([out], [source], group)),
        "alltoall_base_": lambda out, source, group, *_: _exchange([out], [source], group),
        "allgather_into_tensor_coalesced_": _exchange,
        "reduce_scatter_tensor_coalesced_": _exchange,
        "allreduce_": _all_reduce,
        "recv_": _receive,
        "send": lambda *_: FakeWork().boxed(),
    }
    with warnings.catch_warnings(action="ignore"):  # that an operator is overridden
        for name, operator in operators.items():
            for key in ("CPU", "CUDA"):
                _library.impl(name, operator, key)


def _exchange(outs: list[Tensor], sources: list[Tensor], group: Any, *_: Any) -> Any:
    for out, source in zip(outs, sources, strict=True):
        _fill(out, source)
    return _count(group, sum(max(out.nbytes, source.nbytes) for out, source in zip(outs, sources, strict=True)))


def _all_reduce(tensors: list[Tensor], group: Any, *_: Any) -> Any:
    return tensors, _count(group, 2 * sum(tensor.nbytes for tensor in tensors))


def _receive(tensors: list[Tensor], group: Any, *_: Any) -> Any:
    for tensor in tensors:
        tensor.detach().normal_(std=0.02)
        received[dist.ProcessGroup.unbox(group).group_desc] += tensor.nbytes
    return FakeWork().boxed()


def _count(boxed: Any, whole: int) -> Any:
    group = dist.ProcessGroup.unbox(boxed)
    received[group.group_desc] += whole * (group.size() - 1) // group.size()
    return FakeWork().boxed()


def _fill(out: Tensor, source: Tensor) -> None:
    """Repeats or cuts `source` into `out`: a kernel's speed depends on its values, through the card's power limit."""
    if not source.numel() or out.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
        return  # the optimizer's shards are views of the whole
    source, flat = source.detach().reshape(-1), out.detach().view(-1)
    whole, rest = divmod(len(flat), len(source))
    flat[: len(flat) - rest].view(whole, len(source)).copy_(source)
    flat[len(flat) - rest :].copy_(source[:rest])
