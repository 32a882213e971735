"""Makes a trainer's NCCL connections ahead of their first use.

Their buffers stay on the GPU when the trainer is offloaded, so an engine beside it must see them before it sizes its
caches. And they cannot come out of the memory that torch's allocator has cached by the time of a first use.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import nn

from slimecp.config import Config
from slimecp.planner.communicators import Traffic, group_traffic
from slimecp.weights.shards import WeightGatherer

# Float32 elements of a whole message. NCCL chooses an algorithm, and how many channels it takes, by the size.
_SIZES = (1, 1 << 18, 1 << 24)


def open_communicators(
    config: Config, groups: ProcessGroupCollection, model: nn.Module, gatherer: WeightGatherer, device: torch.device
) -> None:
    """Collective."""
    named = group_traffic(config, groups.pp.rank())
    trains_experts = any(each.requires_grad and not getattr(each, "allreduce", True) for each in model.parameters())
    if not (trains_experts or config.algorithm.use_critic):
        named.pop("expt_dp", None)
    wanted: list[tuple[Any, Traffic]] = [
        (dist.group.WORLD if name == "world" else getattr(groups, name), each) for name, each in named.items()
    ]
    cluster = config.cluster
    if config.checkpoint.save_hf or not config.debug.debug_train_only:
        on_every_rank = cluster.colocate and cluster.update_weight_transport != "disk"
        wanted += [(group, Traffic.GATHERS) for group in gatherer.groups_in_use(on_every_rank)]
    for group, traffic in wanted:
        for size in _SIZES if device.type == "cuda" and traffic != Traffic.STATISTICS else _SIZES[:1]:
            _exercise(group, traffic, torch.zeros(group.size(), max(size // group.size(), 1), device=device))
    if device.type == "cuda":
        torch.cuda.synchronize()


def _exercise(group: dist.ProcessGroup, traffic: Traffic, rows: torch.Tensor) -> None:
    """There is a row for each rank."""
    rank, whole = group.rank(), rows.view(-1)
    if traffic & (Traffic.STATISTICS | Traffic.SUMS):
        dist.all_reduce(whole, group=group)
    if Traffic.GATHERS in traffic:
        own = torch.zeros_like(rows[rank])
        dist.all_gather_into_tensor(whole, own, group=group)
        dist.reduce_scatter_tensor(own, whole, group=group)
    if Traffic.ALL_TO_ALL in traffic:
        dist.all_to_all_single(torch.empty_like(whole), whole, group=group)
    if Traffic.NEIGHBOURS in traffic:
        transfers = [
            dist.P2POp(way, rows[row], group=group, group_peer=peer)
            for peer in (rank - 1, rank + 1)
            if 0 <= peer < group.size()
            for way, row in ((dist.isend, rank), (dist.irecv, peer))
        ]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
