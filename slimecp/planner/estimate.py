"""One GPU's memory at the peak of each phase, term by term."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from slimecp.blocks import Cost, Layer
from slimecp.blocks.recomputation import Run, StageShare, by_run, plain_runs
from slimecp.config import Config
from slimecp.config.critic import other_role
from slimecp.config.engine_groups import rollout_groups
from slimecp.config.passthrough import passthrough_attributes
from slimecp.errors import UsageError
from slimecp.planner.communicators import communicator_count
from slimecp.planner.layers import head_cost
from slimecp.planner.mtp import mtp_peak, trained_mtp_layer
from slimecp.planner.parameters import ParameterCounts, StageParameters
from slimecp.planner.pieces import OPTIMIZER_PIECE
from slimecp.planner.recomputation import USABLE, chosen_runs, flagged_runs
from slimecp.planner.shapes import RankShape
from slimecp.planner.tower import PHASE, tower_peak
from slimecp.planner.weight_sync import sync_peak
from slimecp.planner.workload import Workload

GIB = 1 << 30

# Allowances for what is not a tensor of the trainer. They are assumptions, not measurements.
CUDA_CONTEXT = 3 * GIB // 2
PER_COMMUNICATOR = GIB // 2  # by the sizes of NCCL's buffers for its rings, trees and NVLink SHARP
LEAST_FOR_NCCL = 2 * GIB
FRAGMENTATION = 0.2  # of the tensors that come and go; weights, gradients and optimizer state are allocated once
RESTING_ENGINE = 3 * GIB  # a colocated engine that has released its weights and caches
ENGINE_SHARE = 0.85  # of the card, when --sglang-mem-fraction-static is not given

_MOMENT_BYTES = {"fp32": 4, "bf16": 2}


@dataclass(frozen=True)
class Usage:
    """Bytes at the peak of one phase."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0  # kept for backward
    working: int = 0  # what the layer, head or step at work needs besides
    engine: int = 0
    allowance: int = 0

    @property
    def tensors(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.working

    @property
    def total(self) -> int:
        return self.tensors + self.engine + self.allowance


@dataclass(frozen=True)
class StagePlan:
    layers: int
    in_flight: int  # micro-batches between their forward and their backward
    phases: dict[str, Usage]
    host_bytes: int  # per GPU
    runs: tuple[Run, ...]  # how the largest micro-batch is recomputed
    may_save: int  # bytes that any micro-batch may hold between its forward and its backward
    forgone: int  # results that full recomputation keeps where it has room, and here has none for

    @property
    def peak(self) -> int:
        return max(usage.total for usage in self.phases.values())


@dataclass(frozen=True)
class _State:
    """Bytes that a role holds on a rank for the whole job."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    offloaded: int = 0  # optimizer state that never leaves the host
    trains_tower: bool = False

    @property
    def parked(self) -> int:
        return self.weights + self.optimizer + self.offloaded


class Estimator:
    """For one model on one size of card, under any flags."""

    def __init__(self, config: Config, capacity: int) -> None:
        self.capacity = capacity
        self._counts = ParameterCounts.of(config)
        # A critic is counted with an output matrix and a head's tiles, which are larger than its own.
        self._others_counts = ParameterCounts.of(other_role(config)) if config.algorithm.use_critic else self._counts

    def peak(self, config: Config, context_len: int) -> int:
        return max(stage.peak for stage in self.stages(config, Workload.of(config, context_len)))

    def stages(self, config: Config, work: Workload, micro_batches: int | None = None) -> list[StagePlan]:
        """By default a step has enough micro-batches to fill the pipeline."""
        rank, stacks = RankShape(config, work), stage_stacks(config)
        other = RankShape(other_role(config), work) if config.algorithm.use_critic else None
        plans = []
        for index, layers in enumerate(stacks):
            place = StageShare(layers, rank.share), index, micro_batches or len(stacks)
            own = _state(rank, self._counts, index)
            others = _state(other, self._others_counts, index) if other else _State()
            plan = self._stage(rank, own, others, *place)
            if other and not config.critic.actor:
                phases = self._stage(other, others, own, *place).phases
                critics = max(phases["backward"], phases.get(PHASE, Usage()), key=lambda usage: usage.total)
                plan = replace(plan, phases=plan.phases | {"critic": critics})
            plans.append(plan)
        return plans

    def _stage(
        self, rank: RankShape, own: _State, others: _State, stage: StageShare, index: int, micro_batches: int
    ) -> StagePlan:
        """`others` is what the other role holds, if there is one."""
        config, cluster = rank.config, rank.config.cluster
        to_the_end = config.parallel.pipeline_model_parallel_size - index
        first, last, in_flight = index == 0, to_the_end == 1, min(to_the_end, micro_batches)
        held = self._counts.of_stage(rank, stage.layers, first, last)
        layers, adapted = stage.costs, bool(config.lora.lora_rank)
        roles = [own] if config.roles_take_turns else [own, others]
        on_device = [sum(getattr(each, term) for each in roles) for term in ("weights", "gradients", "optimizer")]
        serving, loading, resting = self._engine(rank)
        fixed = CUDA_CONTEXT + nccl_bytes(config)

        def usage(working: int, activations: int = 0, engine: int = resting, parked: bool = False) -> Usage:
            allowance = fixed + int(FRAGMENTATION * (activations + working))
            weights, gradients, optimizer = (0, 0, 0) if parked else on_device
            return Usage(weights, gradients, optimizer, activations, working, engine, allowance)

        def backward(runs: Sequence[Run]) -> Usage:
            activations, working = _backward_peak(
                rank, stage, runs, in_flight, first, last, self._counts.trains_embedding
            )
            return usage(working, activations)

        phases = {}
        forward = _forward_peak(rank, layers, first, last)
        frozen_models = (config.algorithm.needs_reference and not adapted) + config.distillation.trainer_runs_teacher
        if config.algorithm.compute_advantages_and_returns:
            # The reference's and the teacher's weights wait on the host, and are swapped in one parameter at a time.
            phases["log_probs"] = usage(max(forward, rank.width * held.largest * bool(frozen_models)))
        may_save = self._may_save(config, stage, in_flight, backward)
        phases["backward"] = backward(runs := chosen_runs(config, stage, may_save))
        if first and config.architecture.tower:
            spare = self._room(config, usage(0))
            phases[PHASE] = usage(tower_peak(config, rank.context_len, own.trains_tower, spare))
        widths = _state_widths(rank)
        widened = len(widths) if config.optimizer.optimizer_cpu_offload else widths.count(2)
        piece = min(OPTIMIZER_PIECE, held.largest)
        phases["optimizer_step"] = usage(piece * (4 * widened + (6 if 2 in widths else 0)))
        if config.eval.val_data or config.eval.val_size:
            phases["validation"] = usage(forward)
        if not config.debug.debug_train_only or config.checkpoint.save_hf:
            merging = (rank.width + 4) * self._counts.largest_in_a_layer(rank) * adapted
            phases["weight_sync"] = usage(
                sync_peak(config, self._counts, first) + merging, engine=loading, parked=cluster.offload_train
            )
        if cluster.colocate and not cluster.offload_train:
            phases["generation"] = usage(0, engine=serving)

        parks = cluster.offload_train or config.roles_take_turns
        host = own.weights * frozen_models + sum(each.parked if parks else each.offloaded for each in (own, others))
        host += own.weights * config.model.quantization_aware  # the exact values, during a pass
        return StagePlan(len(layers), in_flight, phases, host, runs, may_save, stage.forgone(runs))

    def _may_save(
        self, config: Config, stage: StageShare, in_flight: int, backward: Callable[[Sequence[Run]], Usage]
    ) -> int:
        """What the largest micro-batch must save, and an equal part of the room that is left."""

        def room(runs: Sequence[Run]) -> float:
            return self._room(config, backward(runs))

        runs = plain_runs(len(stage.layers), None, None)
        if config.parallel.recompute_granularity == "auto" and room(runs) >= 0:
            return stage.saved_bytes(runs)
        runs = flagged_runs(config, len(stage.layers))
        return stage.saved_bytes(runs) + int(max(room(runs), 0)) // in_flight

    def _room(self, config: Config, usage: Usage) -> float:
        limit = USABLE * self.capacity
        return (limit - usage.total) / (1 + FRAGMENTATION) if config.device == "cuda" else limit - usage.tensors

    def _engine(self, rank: RankShape) -> tuple[int, int, int]:
        """What a colocated engine holds while it generates, while it takes weights, and while the trainer works."""
        cluster = rank.config.cluster
        if not cluster.colocate:
            return 0, 0, 0
        groups = rollout_groups(rank.config) or [rank.config]  # the fullest GPU counts
        narrowest = min(each.cluster.rollout_num_gpus_per_engine for each in groups if each.fleets.role == "policy")
        weights = rank.width * self._counts.total // narrowest
        share = max(map(engine_share, groups))
        serving = RESTING_ENGINE + max(weights, int(share * self.capacity))
        return (serving, RESTING_ENGINE + weights, RESTING_ENGINE) if cluster.offload_rollout else (serving,) * 3


def _state(rank: RankShape, counts: ParameterCounts, index: int) -> _State:
    config, stages = rank.config, rank.config.stage_layers
    layers, ends = range(sum(stages[:index]), sum(stages[: index + 1])), (index == 0, index == len(stages) - 1)
    held = counts.of_stage(rank, config.architecture.stack[layers.start : layers.stop], *ends)
    trained, ranks = counts.trained_in_stage(rank, layers, *ends), config.world_size // len(stages)

    def owned(parameters: StageParameters) -> int:
        return parameters.dense * rank.tp // ranks + parameters.experts * rank.ep // ranks

    weights, state = rank.width * held.total, sum(_state_widths(rank)) * owned(trained)
    if config.lora.lora_rank:  # a draft beside the adapters is trained whole, so it has master weights
        whole = counts.trained_additions(rank, *ends)
        weights += 4 * (trained.total - whole.total)
        state += 4 * owned(whole) * (rank.width < 4)
    offloaded = state * config.optimizer.optimizer_cpu_offload
    return _State(weights, 4 * trained.total, state - offloaded, offloaded, counts.trains_tower)


def _state_widths(rank: RankShape) -> list[int]:
    """Bytes of each of a parameter's optimizer states. Float32 weights, as adapters are, are their own masters."""
    options, has_master = rank.config.optimizer, rank.width < 4 and not rank.config.lora.lora_rank
    return [4] * has_master + [_MOMENT_BYTES[options.exp_avg_dtype], _MOMENT_BYTES[options.exp_avg_sq_dtype]]


def nccl_bytes(config: Config) -> int:
    count = communicator_count(config)
    return max(LEAST_FOR_NCCL * (config.world_size > 1), PER_COMMUNICATOR * count)


def engine_share(config: Config) -> float:
    share = passthrough_attributes(config.engine.server_args).get("sglang_mem_fraction_static", ENGINE_SHARE)
    try:
        if 0 < float(share) <= 1:
            return float(share)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"--sglang-mem-fraction-static must be a number above 0 and at most 1, not {share}")


def stage_stacks(config: Config) -> list[tuple[Layer, ...]]:
    edges = pairwise(accumulate(config.stage_layers, initial=0))
    return [config.architecture.stack[start:stop] for start, stop in edges]


def _forward_peak(rank: RankShape, layers: list[Cost], first: bool, last: bool) -> int:
    # The stage's input stays alive, and so does its previous output unless this is the last stage.
    in_layers = (1 if last else 2) * rank.stream + max(layer.forward for layer in layers)
    head = head_cost(rank, rank.config.loss_may_hold_logits)
    return max(in_layers, head.forward + rank.stream * (not first) if last else 0)


def _backward_peak(
    rank: RankShape,
    stage: StageShare,
    runs: Sequence[Run],
    in_flight: int,
    first: bool,
    last: bool,
    trains_embedding: bool,
) -> tuple[int, int]:
    """The saved activations and the working set, at the moment when their sum is highest."""
    mtp_layer = trained_mtp_layer(rank.config)  # for which the embeddings travel beside the hidden states
    moments, saved = [], rank.stream if mtp_layer and not first else 0
    for run, layers in by_run(runs, list(zip(stage.costs, stage.kept_bytes(runs), strict=True))):
        inside = 0
        for cost, _ in layers:  # once replayed, what a layer kept is a part of what it saves
            moments.append((saved, inside + cost.backward + rank.stream))  # with the gradient of the run's output
            inside += cost.saved
        saved += rank.stream + sum(kept for _, kept in layers) if run.recomputed else inside
    if last:
        moments.append((saved, head_cost(rank, rank.config.loss_may_hold_logits).backward))
    if last and mtp_layer:
        moments.append((saved, mtp_peak(rank, mtp_layer)))
    if first and trains_embedding:
        moments.append((0, rank.gathered + rank.weights(rank.vocabulary)))  # the embedding's dense gradient
    own, working = max(moments, key=sum)
    neighbours = rank.stream * (2 - first - last)  # the gradients received from and last sent to other stages
    return (in_flight - 1) * saved + own, working + neighbours * (2 if mtp_layer else 1)
