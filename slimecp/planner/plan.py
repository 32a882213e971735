"""Whether a job fits in GPU memory, how long its step may take, and what to change. Imports without torch."""

import logging
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property

from slimecp.config import Config
from slimecp.planner.budget import packing_budget
from slimecp.planner.card import card_bytes
from slimecp.planner.changes import Change
from slimecp.planner.engine_cache import engines_hold_a_sample
from slimecp.planner.estimate import GIB, Estimator, StagePlan
from slimecp.planner.hardware import GPUS, gpu_of
from slimecp.planner.step_time import Clock, StepTime
from slimecp.planner.suggestions import Suggestion, fastest_layout, suggest, suggest_lora
from slimecp.planner.workload import Context, Workload, implied_context

logger = logging.getLogger(__name__)

DEFAULT_CARD = 80 * GIB
_CONTEXT_STEP = 1024
_LONGEST_CONTEXT = 1 << 26
_SHORT_SAMPLES = 16  # in a context
_RELIEF = 0.85  # after a real failure, a change is worth naming if it takes the planned peak down to this share


@dataclass(frozen=True)
class UnpackedCost:
    """A step of samples that are well below the context, with a fixed number in each micro-batch, and packed."""

    sample_len: int
    seconds: float
    packed_seconds: float


@dataclass(frozen=True)
class Plan:
    config: Config
    capacity: int
    context: Context
    work: Workload
    stages: list[StagePlan]
    longest_context: int  # that fits if no micro-batch is larger than such samples make it; 0 if none does
    suggestions: list[Suggestion]  # empty if the job fits

    @property
    def peak(self) -> int:
        return max(stage.peak for stage in self.stages)

    @property
    def trainer_fits(self) -> bool:
        return self.peak <= self.capacity

    @property
    def engines_fit(self) -> bool:
        return engines_hold_a_sample(self.config, self.context.length, self.capacity)

    @property
    def fits(self) -> bool:
        return self.trainer_fits and self.engines_fit

    @property
    def worst(self) -> tuple[int, str]:
        """The stage and the phase of the peak."""
        places = ((index, phase) for index, stage in enumerate(self.stages) for phase in stage.phases)
        return max(places, key=lambda place: self.stages[place[0]].phases[place[1]].total)

    @cached_property
    def time(self) -> StepTime:
        return Clock(self.config, gpu_of(self.config)).step(self.config, self.context.length, self.stages)

    @cached_property
    def budget(self) -> int | None:
        return packing_budget(self.config, self.capacity)

    @cached_property
    def unpacked_cost(self) -> UnpackedCost | None:
        """None if the job packs."""
        if self.config.packs:
            return None
        config = Change(0, {"share_prefixes": "off"}).applied_to(self.config)  # their prompts' length is unknown
        length = max(self.context.length // _SHORT_SAMPLES, 1)
        tokens = -(-self.work.micro_batch_tokens // config.parallel.context_parallel_size)
        packed = Change(0, {"use_dynamic_batch_size": True, "max_tokens_per_gpu": tokens}).applied_to(config)
        estimator, clock = Estimator(config, self.capacity), Clock(config, gpu_of(config))
        times = (clock.step(job, length, estimator.stages(job, Workload.of(job, length))) for job in (config, packed))
        return UnpackedCost(length, *(time.seconds for time in times))

    @cached_property
    def fastest(self) -> Suggestion | None:
        """Of the layouts that fit on the job's GPUs."""
        return fastest_layout(self.config, self.context.length, Estimator(self.config, self.capacity))


def make_plan(config: Config, card: int = DEFAULT_CARD) -> Plan:
    """--gpu-memory-gib, then --gpu-type, outrank `card`. A job that was parsed for a CPU is planned for bf16 GPUs."""
    config = _on_gpus(config)
    estimator, context = _estimator(config, card), implied_context(config)
    work = Workload.of(config, context.length)
    stages = estimator.stages(config, work)
    plan = Plan(config, estimator.capacity, context, work, stages, _longest_context(config, estimator), [])
    if not plan.fits:
        plan.suggestions.extend(suggest(config, context.length, estimator, estimator.capacity))
    if not plan.trainer_fits:
        plan.suggestions.extend(suggest_lora(config, context.length, estimator.capacity))
    return plan


def log_plan_summary(config: Config) -> None:
    """For the start of a job, which an estimate must never stop."""
    if config.debug.debug_rollout_only:
        return
    try:
        plan = make_plan(config, _local_card(config))
    except Exception as error:
        logger.warning("No memory plan: %s", error)
        return
    summary = (
        f"{plan.peak / GIB:.1f} of {plan.capacity / GIB:.0f} GiB per GPU, in {plan.worst[1].replace('_', ' ')}, "
        f"at a context of {plan.context.length:,} tokens"
    )
    if config.device == "cpu":
        logger.info("Memory plan (for bf16 GPUs, not for this CPU): %s", summary)
    elif plan.fits:
        logger.info("Memory plan: %s; up to %s fit", summary, f"{plan.longest_context:,}")
    elif plan.trainer_fits:
        logger.warning(
            "AN ENGINE PROBABLY CANNOT HOLD ONE SAMPLE of %s tokens (%s).%s",
            *(
                f"{plan.context.length:,}",
                plan.context.source,
                _listed(" Any one of these would fit:", plan.suggestions),
            ),
        )
    else:
        logger.warning(
            "THIS JOB WILL PROBABLY RUN OUT OF GPU MEMORY: it needs %s (%s). `slimecp plan` shows the terms.%s",
            summary,
            plan.context.source,
            _listed(" Any one of these would fit:", plan.suggestions),
        )


def out_of_memory_advice(config: Config, micro_batch_tokens: int) -> str:
    """Flag changes that lower the peak, whether or not the plan had expected the failure."""
    card, config = _local_card(config), _on_gpus(config)
    estimator, context_len = _estimator(config, card), implied_context(config).length
    advice = ""
    if micro_batch_tokens > (planned := Workload.of(config, context_len).micro_batch_tokens):
        advice = f"The flags imply micro-batches of at most {planned:,} tokens, so a sample is longer than they say. "
        samples = 1 if config.packs else config.parallel.micro_batch_size
        context_len = -(-micro_batch_tokens // samples)
    peak = estimator.peak(config, context_len)
    suggestions = suggest(config, context_len, estimator, min(estimator.capacity, int(_RELIEF * peak)))
    advice += f"The planned peak is {peak / GIB:.1f} of {estimator.capacity / GIB:.0f} GiB per GPU."
    if peak <= estimator.capacity:
        advice += " Check that nothing else uses the GPU, and that PYTORCH_ALLOC_CONF has expandable_segments:True."
    if config.chooses_budget and 0 < micro_batch_tokens <= planned:
        half = max(micro_batch_tokens // (2 * config.parallel.context_parallel_size), 1)
        advice += f" If that micro-batch held several samples, --max-tokens-per-gpu {half} packs fewer."
    return advice + _listed(" Any one of these lowers it:", suggestions)


def _listed(heading: str, suggestions: list[Suggestion]) -> str:
    lines = "".join(f"\n  {each.flags}  ({each.peak / GIB:.1f} GiB){each.aside}" for each in suggestions)
    return heading + lines if lines else " Only a shorter context or a smaller model would help."


def _on_gpus(config: Config) -> Config:
    if config.device == "cuda":
        return config
    return replace(config, device="cuda", model=replace(config.model, bf16=True, fp32=False))


def _local_card(config: Config) -> int:
    return (card_bytes() if config.device == "cuda" else None) or DEFAULT_CARD


def _estimator(config: Config, card: int) -> Estimator:
    cluster = config.cluster
    given = cluster.gpu_memory_gib or (GPUS[cluster.gpu_type].memory_gib if cluster.gpu_type else None)
    return Estimator(config, card if given is None else int(given * GIB))


def _longest_context(config: Config, estimator: Estimator) -> int:
    unpacked = replace(config, parallel=replace(config.parallel, max_tokens_per_gpu=1)) if config.packs else config
    lengths = range(_CONTEXT_STEP, _LONGEST_CONTEXT + 1, _CONTEXT_STEP)
    trained = bisect_right(lengths, estimator.capacity, key=lambda n: estimator.peak(unpacked, n))

    def is_too_long_for_engines(length: int) -> bool:
        job = replace(config, rollout=replace(config.rollout, rollout_max_context_len=length))  # it divides their cache
        return not engines_hold_a_sample(job, length, estimator.capacity)

    return _CONTEXT_STEP * bisect_right(lengths[:trained], False, key=is_too_long_for_engines)
