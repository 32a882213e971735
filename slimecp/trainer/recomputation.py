"""Decides, for each micro-batch of a step, what backward recomputes on this rank."""

import logging
from collections.abc import Sequence

import psutil
import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from slimecp.blocks.recomputation import Run, StageShare
from slimecp.config import Config
from slimecp.planner.estimate import GIB, Estimator, stage_stacks
from slimecp.planner.recomputation import chosen_runs
from slimecp.planner.shapes import RankShape
from slimecp.planner.workload import Workload
from slimecp.trainer.flop_count import FlopCount
from slimecp.trainer.ranks import from_all_ranks, speaks_for_stage

logger = logging.getLogger(__name__)


class Recomputation:
    """Ranks that exchange anything in a layer must replay it alike, so each decides from the same numbers."""

    def __init__(self, config: Config, groups: ProcessGroupCollection) -> None:
        self._config, self._stage, self._may_speak = config, groups.pp.rank(), speaks_for_stage(groups)
        self._layers = stage_stacks(config)[self._stage]
        self.capacity: int = min(from_all_ranks(_capacity(config)))
        self._estimator = Estimator(config, self.capacity)
        self.repeated_flops = 0.0  # by this rank's layers, in all steps so far
        self.flop_count = FlopCount(config, self._stage == groups.pp.size() - 1)

    def plan(self, micro_batches: Sequence[Workload]) -> list[tuple[Run, ...]]:
        config, sizes = self._config, micro_batches
        if config.parallel.expert_model_parallel_size > 1:  # other replicas' tokens come to this rank's experts
            sizes = [Workload.covering(each) for each in zip(*from_all_ranks(sizes), strict=True)]
        may_save = self._estimator.stages(config, Workload.covering(sizes), len(sizes))[self._stage].may_save
        plans = []
        for own, size in zip(micro_batches, sizes, strict=True):
            stage = self._share(size)
            plans.append(runs := chosen_runs(config, stage, may_save))
            at_work = stage if own == size else self._share(own)
            self.repeated_flops += at_work.repeated_flops(runs)
            self.flop_count.add(at_work, runs, own)
            if self._may_speak and stage.forgone(runs):
                self._may_speak = False
                logger.info(
                    "Stage %d has no room to keep every attention output and routing of a micro-batch of %s tokens. "
                    "Backward computes the others again, which is slower; `slimecp plan` shows the memory",
                    self._stage,
                    f"{size.micro_batch_tokens:,}",
                )
        return plans

    def _share(self, work: Workload) -> StageShare:
        return StageShare(self._layers, RankShape(self._config, work).share)


def _capacity(config: Config) -> int:
    if (given := config.cluster.gpu_memory_gib) is not None:
        return int(given * GIB)
    if config.device == "cuda":
        return torch.cuda.get_device_properties().total_memory
    return psutil.virtual_memory().total // (2 * config.cluster.actor_num_gpus_per_node)  # half is for other processes
