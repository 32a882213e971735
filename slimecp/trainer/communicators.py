"""Opens a trainer's NCCL communicators ahead of their first use.

NCCL allocates a group's buffers at its first collective, and those of a pair of ranks at their first exchange. They
stay on the GPU when the trainer is offloaded, so an engine beside it must see them before it sizes its caches.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

_ELEMENTS = 1 << 16  # for each rank; the smallest messages would set up one channel only


def open_communicators(
    groups: ProcessGroupCollection, has_experts: bool, others: Sequence[dist.ProcessGroup], device: torch.device
) -> None:
    """Collective."""
    collective: list[Any] = [dist.group.WORLD, groups.tp, groups.cp, groups.dp_cp, groups.pp, groups.embd, *others]
    pairwise = [groups.tp, groups.cp, groups.pp]
    if has_experts:
        collective += [groups.ep, groups.expt_dp]
        pairwise.append(groups.ep)
    for group in filter(_has_peers, dict.fromkeys(collective)):
        whole = torch.zeros(group.size() * _ELEMENTS, device=device)
        own = torch.zeros(_ELEMENTS, device=device)
        dist.all_reduce(whole, group=group)
        dist.all_gather_into_tensor(whole, own, group=group)
        dist.reduce_scatter_tensor(own, whole, group=group)
    for group in filter(_has_peers, pairwise):
        whole = torch.zeros(group.size() * _ELEMENTS, device=device)
        dist.all_to_all_single(torch.empty_like(whole), whole, group=group)
    if device.type == "cuda":
        torch.cuda.synchronize()


def _has_peers(group: dist.ProcessGroup | None) -> bool:
    return isinstance(group, dist.ProcessGroup) and group.size() > 1
