"""An estimate of one optimizer step's time on GPUs, from FLOPs, bytes on each link and the pipeline's schedule.

By default every sample is taken to be as long as the planned context. The shares of rated speeds below are
assumptions: `benchmarks.one_rank` measures them on a card.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cache

from slimecp.blocks import Exchange
from slimecp.blocks.recomputation import Run, StageShare, by_run
from slimecp.config import Config
from slimecp.planner.estimate import StagePlan, stage_stacks
from slimecp.planner.flops import forward_flops, training_flops
from slimecp.planner.hardware import Gpu
from slimecp.planner.links import Links
from slimecp.planner.mtp import mtp_flops, trained_mtp_layer
from slimecp.planner.parameters import ParameterCounts, StageParameters
from slimecp.planner.pipeline import simulate_pipeline
from slimecp.planner.shapes import RankShape
from slimecp.planner.workload import Workload

PRODUCT_EFFICIENCY = 0.7
ATTENTION_EFFICIENCY = 0.6
MEMORY_EFFICIENCY = 0.8
ASSUMED_BATCH = 128  # samples in a step, when no flag says

_ATTENTION_BACKWARD = 2.5  # times its forward, since it makes the scores again
_ACTIVATION_PASSES = 2, 4  # over what a layer saves, by norms and other elementwise work: in forward, in backward
_ADAPTER_PASSES = 2  # times as many under LoRA, which adds to each output and to each gradient of an input
_ADAMW_BYTES = 38  # moved for each parameter: its gradient twice, three states in and out, the weight, and zeroing

Cover = Callable[[Exchange], float]  # the FLOPs that run while an exchange is under way
Load = Callable[[Config, int, int], tuple[int, Workload]]  # as `Workload.of_step`


@dataclass(frozen=True)
class StepParts:
    """Seconds, as the mean over the pipeline's stages."""

    compute: float  # forward and backward
    recomputation: float
    communication: float  # within layers and between stages, where no compute hides it
    pipeline_idle: float
    log_prob_passes: float  # of the old policy and the reference model, with their own waiting
    optimizer: float  # with the reduction of gradients and the gathering of weights
    critic: float = 0.0  # its values and its training, taken to cost what the actor's do, and the changes of turn


@dataclass(frozen=True)
class StepTime:
    gpu: Gpu
    samples: int
    micro_batches: int  # of each replica
    parts: StepParts
    mfu: float  # of forward and backward, as perf/actor_train_mfu
    executed_over_model_flops: float
    stage_seconds: tuple[float, ...]  # each stage's work on one micro-batch, without waiting

    @property
    def seconds(self) -> float:
        return sum(astuple(self.parts))


@dataclass(frozen=True)
class _StageTime:
    """Of one micro-batch."""

    forward: float
    backward: float
    recomputation: float
    exposed_forward: float
    exposed_backward: float  # with the recomputation's
    executed_flops: float
    on_card: float  # of the first three, without waiting for the host. Packing goes by it, so no MTP head counts

    @property
    def passes(self) -> tuple[float, float]:
        return self.forward + self.exposed_forward, self.backward + self.recomputation + self.exposed_backward


def batch_is_given(config: Config) -> bool:
    return bool(config.given & {"global_batch_size", "num_steps_per_rollout", "rollout_batch_size"})


def product_speed(config: Config, gpu: Gpu) -> float:
    return gpu.flops * PRODUCT_EFFICIENCY / (1 if config.model.bf16 else 16)  # no tensor cores


class Clock:
    """For steps of one size with one model on one kind of card, under any layout."""

    def __init__(
        self, config: Config, gpu: Gpu, cover: Cover = lambda exchange: exchange.cover, load: Load = Workload.of_step
    ) -> None:
        self._gpu, self._cover, self._load = gpu, cover, load
        self._samples = max(config.rollout.global_batch_size, 1 if batch_is_given(config) else ASSUMED_BATCH)
        self._counts = ParameterCounts.of(config)
        self._product_speed = product_speed(config, gpu)
        self._attention_speed = self._product_speed * ATTENTION_EFFICIENCY / PRODUCT_EFFICIENCY
        self._memory_speed = gpu.memory_speed * MEMORY_EFFICIENCY

    def step(self, config: Config, context_len: int, plans: Sequence[StagePlan] | None = None) -> StepTime:
        """Without `plans` nothing is recomputed, which gives a lower bound."""
        own_samples = -(-self._samples // config.data_parallel_size)
        count, work = self._load(config, context_len, own_samples)
        rank = RankShape(config, work)
        links, stacks = Links(config, self._gpu), stage_stacks(config)

        # Stages in the middle are often alike.
        stage_time = cache(lambda layers, *rest: self._stage(rank, links, StageShare(layers, rank.share), *rest))
        stages, updates, swaps, start = [], [], [], 0
        for index, layers in enumerate(stacks):
            ends = index == 0, index == len(stacks) - 1
            held = self._counts.of_stage(rank, layers, *ends)
            trained = self._counts.trained_in_stage(rank, range(start, start := start + len(layers)), *ends)
            stages.append(stage_time(layers, plans[index].runs if plans else (), held, trained, ends[1]))
            updates.append(self._update(rank, links, trained))
            swaps.append(_changes_of_turn(rank, links, held, trained))

        def total(seconds: Iterable[float]) -> float:
            return count * sum(seconds) / len(stages)

        training = _pipeline_seconds([stage.passes for stage in stages], count)
        forwards = [stage.passes[0] for stage in stages]
        scoring = sum(forwards) + (count - 1) * max(forwards)
        parts = StepParts(
            compute=total(stage.forward + stage.backward for stage in stages),
            recomputation=total(stage.recomputation for stage in stages),
            communication=total(stage.exposed_forward + stage.exposed_backward for stage in stages),
            pipeline_idle=max(training - total(sum(stage.passes) for stage in stages), 0),
            log_prob_passes=_log_prob_passes(config) * scoring,
            optimizer=max(updates),
            critic=(scoring + training + max(updates) + max(swaps)) * config.algorithm.use_critic,
        )
        model = rank.model  # a token of a shared prefix counts once
        products = work.micro_batch_tokens * (forward_flops(model, 1, 1) - model.pair_flops)
        each = training_flops(products, work.pairs * model.pair_flops, frozen=bool(config.lora.lora_rank))
        model_flops = count * each * self._samples / own_samples / config.world_size
        executed = total(stage.executed_flops for stage in stages)
        mfu = model_flops / training / self._gpu.flops
        busy = tuple(stage.forward + stage.backward + stage.recomputation for stage in stages)
        return StepTime(self._gpu, self._samples, count, parts, mfu, executed / model_flops, busy)

    def card_seconds(self, config: Config, work: Workload, plans: Sequence[StagePlan] | None = None) -> list[float]:
        """Each stage's work on one micro-batch, if its card never waited for the host or for a link."""
        rank, links, seconds, start = RankShape(config, work), Links(config, self._gpu), [], 0
        for index, layers in enumerate(stacks := stage_stacks(config)):
            ends, runs = (index == 0, index == len(stacks) - 1), plans[index].runs if plans else ()
            held = self._counts.of_stage(rank, layers, *ends)
            trained = self._counts.trained_in_stage(rank, range(start, start := start + len(layers)), *ends)
            seconds.append(
                self._stage(rank, links, StageShare(layers, rank.share), runs, held, trained, ends[1]).on_card
            )
        return seconds

    def _stage(
        self,
        rank: RankShape,
        links: Links,
        stage: StageShare,
        runs: Sequence[Run],
        held: StageParameters,
        trained: StageParameters,
        last: bool,
    ) -> _StageTime:
        share, layers = stage.share, stage.layers
        attention = share.flops(0, sum(layer.pair_flops for layer in layers))
        head = share.flops(2 * rank.model.hidden_size * rank.model.vocab_size) if last else 0
        products = stage.forward_flops - attention + head
        moved = sum(cost.saved for cost in stage.costs) / self._memory_speed
        moved *= _ADAPTER_PASSES if rank.config.lora.lora_rank else 1
        weights, launches = held.total / self._memory_speed, sum(layer.host_seconds for layer in layers)
        forward = products / self._product_speed + attention / self._attention_speed
        forward += _ACTIVATION_PASSES[0] * moved + rank.width * weights
        learning = min(trained.total / held.total, 1)  # the share of the weights that need a gradient
        backward = (1 + learning) * products / self._product_speed
        backward += _ATTENTION_BACKWARD * attention / self._attention_speed + _ACTIVATION_PASSES[1] * moved
        backward += (rank.width + 8 * learning) * weights  # float32 gradients are added to

        repeated, replayed = head, 0.0  # the head makes its logits again
        if runs:
            repeated += stage.repeated_flops(runs)
            replayed = sum(len(part) for run, part in by_run(runs, layers) if run.recomputed) / len(layers)
        if runs and share.drops_cores:
            repeated += attention
        recomputation = repeated / self._product_speed + replayed * (
            _ACTIVATION_PASSES[0] * moved + rank.width * weights
        )

        def exposed(exchanges: Counter[Exchange]) -> float:
            waits = (
                count * max(links.seconds(each.group, each.size) - self._cover(each) / self._product_speed, 0)
                for each, count in exchanges.items()
            )
            return sum(waits)

        by_direction: dict[bool, Counter[Exchange]] = {False: Counter(), True: Counter()}
        for layer, count in Counter(layers).items():
            for each in layer.exchanges(share):
                by_direction[each.backward][each] += count
        if runs:
            by_direction[True].update(stage.repeated_exchanges(runs))
        sending = links.seconds("pp", rank.stream)
        executed, backward_launches = (2 + learning) * products + 3 * attention + repeated, 2 * launches
        on_card = forward + backward + recomputation
        # The MTP head runs only in training, so all of it counts with backward.
        mtp_layer = trained_mtp_layer(rank.config)
        if mtp_layer and last:
            own_products, own_attention = mtp_flops(rank.config, share)
            own_products += head  # made twice, and with no gradient for the weight
            backward += 3 * own_products / self._product_speed
            backward += (1 + _ATTENTION_BACKWARD) * own_attention / self._attention_speed
            backward += sum(_ACTIVATION_PASSES) * mtp_layer.memory(share).saved / self._memory_speed
            executed += 3 * (own_products + own_attention)
            backward_launches += 3 * mtp_layer.host_seconds
            by_direction[True].update(mtp_layer.exchanges(share))
        return _StageTime(
            forward=max(forward, launches),
            backward=max(backward, backward_launches),
            recomputation=max(recomputation, replayed * launches),
            exposed_forward=exposed(by_direction[False]) + sending,
            exposed_backward=exposed(by_direction[True]) + sending * (3 if mtp_layer else 1),  # with embeddings
            executed_flops=executed,
            on_card=on_card,
        )

    def _update(self, rank: RankShape, links: Links, trained: StageParameters) -> float:
        seconds = 0.0
        for group, parameters in (("dp", trained.dense), ("expert_dp", trained.experts)):
            owned = parameters / links.ranks(group)
            seconds += links.seconds(group, (4 + rank.width) * (parameters - owned))
            seconds += _ADAMW_BYTES * owned / self._memory_speed
            if rank.config.optimizer.optimizer_cpu_offload:
                seconds += links.host_seconds(2 * 12 * owned)
        return seconds


def _changes_of_turn(rank: RankShape, links: Links, held: StageParameters, trained: StageParameters) -> float:
    """A step's share of the time in which both roles go to the host and back."""
    config = rank.config
    if not config.roles_take_turns:
        return 0.0
    owned = trained.dense / links.ranks("dp") + trained.experts / links.ranks("expert_dp")
    size = rank.width * held.total + 12 * owned * (not config.optimizer.optimizer_cpu_offload)
    return links.host_seconds(4 * size) / steps_per_rollout(config)


def steps_per_rollout(config: Config) -> int:
    return config.rollout.num_steps_per_rollout if "rollout_batch_size" in config.given else 1


def _pipeline_seconds(passes: Sequence[tuple[float, float]], count: int) -> float:
    """Once the pipeline is full, each further micro-batch adds the slowest stage's time."""
    simulated = min(count, 2 * len(passes))
    forward, backward = ([[seconds] * simulated for seconds in column] for column in zip(*passes, strict=True))
    return simulate_pipeline(forward, backward).time + (count - simulated) * max(map(sum, passes))


def _log_prob_passes(config: Config) -> int:
    algorithm = config.algorithm
    if not algorithm.compute_advantages_and_returns:
        return 0
    needs_old_policy = steps_per_rollout(config) > 1 or bool(algorithm.kl_coef) or config.distillation.use_opd
    frozen_models = algorithm.needs_reference + config.distillation.trainer_runs_teacher
    return frozen_models + (needs_old_policy and not algorithm.use_rollout_logprobs)
