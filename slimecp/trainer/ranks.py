"""The process groups of a trainer, and how its ranks pool their numbers."""

import logging
from collections.abc import Mapping

import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection

from slimecp.blocks import Moe
from slimecp.config import Config
from slimecp.cpu.scheduling import avoid_preemption_on_wakeup


def initialize_groups(config: Config) -> ProcessGroupCollection:
    """A process's second trainer gets the groups of its first."""
    if parallel_state.model_parallel_is_initialized():
        return ProcessGroupCollection.use_mpu_process_groups()
    parallel = config.parallel
    if config.device == "cpu":
        avoid_preemption_on_wakeup()
    logging.getLogger("megatron").setLevel(logging.WARNING)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor_model_parallel_size,
        pipeline_model_parallel_size=parallel.pipeline_model_parallel_size,
        context_parallel_size=parallel.context_parallel_size,
        expert_model_parallel_size=parallel.expert_model_parallel_size,
        expert_tensor_parallel_size=1 if config.architecture.find(Moe) else None,
        distributed_timeout_minutes=config.cluster.distributed_timeout_minutes,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(config.rollout.seed)
    return ProcessGroupCollection.use_mpu_process_groups()


def speaks_for_stage(groups: ProcessGroupCollection) -> bool:
    return groups.tp.rank() == 0 and groups.dp_cp.rank() == 0


def speaks_for_replica(groups: ProcessGroupCollection) -> bool:
    """The last stage has the losses, and all its TP and CP ranks have the same ones."""
    return groups.pp.rank() == groups.pp.size() - 1 and groups.tp.rank() == 0 and groups.cp.rank() == 0


def sum_over_replicas(groups: ProcessGroupCollection, values: Mapping[str, float]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for share in from_all_ranks(dict(values) if speaks_for_replica(groups) else {}):
        for name, value in share.items():
            totals[name] = totals.get(name, 0.0) + value
    return totals


def from_all_ranks[Value](value: Value) -> list[Value]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
