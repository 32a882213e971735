"""Searches for the flags that make a whole iteration fastest on a job's own GPUs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slimecp.config import Config, parse_config
from slimecp.config.layout_checks import engine_problems
from slimecp.errors import UsageError
from slimecp.planner import engine_changes as engines
from slimecp.planner.changes import Change, keeping_the_batch
from slimecp.planner.decoding import Decoder
from slimecp.planner.engine_changes import Placement
from slimecp.planner.estimate import Estimator
from slimecp.planner.generation import Generation
from slimecp.planner.hardware import gpu_of
from slimecp.planner.iteration import (
    Iteration,
    estimate_iteration,
    generation_of,
    training_clock,
    training_seconds,
)
from slimecp.planner.lengths import Demand
from slimecp.planner.suggestions import fastest_layout
from slimecp.planner.workload import Workload, implied_context

_NOISE = 0.01  # a flag that gains less is left out
_WORTH_A_POLICY = 0.03  # and so is one that gains less than this, and changes what is sampled
_HEAD_COST = 0.07  # of training, roughly. It only ranks the candidates
_MOST_SEARCHES = 3  # for the trainer's layout, among the splits of the GPUs
# Flags that the search for a layout must leave alone: one rounds the optimizer's state, and one is chosen here.
_KEPT = frozenset({"exp_avg_dtype", "rollout_num_gpus_per_engine"})
_POLICY_CHANGES = {
    "sglang_quantization": "the engines sample from weights rounded to FP8",
    "sglang_kv_cache_dtype": "the engines attend to keys and values rounded to FP8",
    "fully_async": "samples come from weights that are some versions old",
    "async_max_concurrent_samples": "more samples are under way at once, so they are older",
}
_ENDED_STREAM = {"fully_async": "samples come from the current weights"}


@dataclass(frozen=True)
class FastJob:
    change: Change  # empty if the job is the fastest already
    iteration: Iteration

    @property
    def policy_changes(self) -> dict[str, str]:
        """The flags that change the sampling policy, and how."""
        values = self.change.values
        changes = _POLICY_CHANGES | _ENDED_STREAM if values.get("fully_async") is False else _POLICY_CHANGES
        return {Change(0, {key: values[key]}).flags: how for key, how in changes.items() if key in values}


def fastest_jobs(
    config: Config, argv: Sequence[str], card: int, demand: Demand, own: Iteration | None
) -> tuple[FastJob | None, FastJob | None]:
    """The fastest that samples from the same policy as the job, and the fastest of all. None if nothing fits.

    `own` is the job's iteration, or None if it does not fit.
    """
    search, unmoved = _Search(config, argv, card, demand), [engines.own_placement(config)]
    colocated = list(engines.colocated(config))
    alike = engines.streaming(config, demand, runs_ahead=False) if config.rollout.fully_async else colocated
    exact = search.improved(FastJob(Change(), own) if own else None, [*unmoved, *alike], rounds=False, gain=_NOISE)
    fastest = search.improved(exact, unmoved + colocated, rounds=True, gain=_WORTH_A_POLICY)
    splits = engines.streaming(config, demand, runs_ahead=True)
    return exact, search.improved(fastest, splits, rounds=True, gain=_WORTH_A_POLICY)


class _Search:
    """Engines are chosen first, against a rough time for training. Only the best choices get a layout of their own."""

    def __init__(self, config: Config, argv: Sequence[str], card: int, demand: Demand) -> None:
        self._config, self._argv, self._card, self._demand = config, argv, card, demand
        self._gpu, self._context_len = gpu_of(config), implied_context(config).length
        self._draft = engines.trained_draft(config)
        self._gpu_seconds = config.world_size * training_seconds(config, self._gpu, demand, ())
        self._decoders: dict[object, Decoder] = {}
        self._generations: dict[str, Generation | None] = {}
        self._layouts: dict[object, Change] = {}

    def improved(
        self, best: FastJob | None, placements: Iterable[Placement], rounds: bool, gain: float
    ) -> FastJob | None:
        """`best`, unless another job is faster by `gain`. With `rounds` its engines may use FP8."""
        to_beat = (1 - gain) * best.iteration.seconds if best else math.inf
        ranked = [(*self._engines(each, rounds, self._draft), each) for each in placements]
        for rough, parts, placement in sorted(ranked, key=lambda entry: entry[0])[:_MOST_SEARCHES]:
            if rough >= to_beat:
                break
            found = self._completed(placement, parts)
            if found is None and self._draft.values:  # the trainer may lack the room for a head
                found = self._completed(placement, self._engines(placement, rounds, Change())[1])
            if found and found.iteration.seconds < to_beat:
                best, to_beat = found, found.iteration.seconds
        return best

    def _engines(self, placement: Placement, rounds: bool, draft: Change) -> tuple[float, list[Change]]:
        placed = placement.change.applied_to(self._config)
        share, options = engines.larger_share(placed, self._card), []
        for width in engines.widths(placed, placement):
            sized = width.applied_to(placed)
            if any(engine_problems(sized)):
                continue
            for drafting in [[], [draft]] if draft.values else [[]]:
                parts = [width, share, *drafting, *(engines.fp8(sized) if rounds else ())]
                balance = engines.balanced_cache(Change.joined(parts).applied_to(placed), self._demand)
                if self._rough(placement, [*parts, balance]) < math.inf:  # it may leave no room for the longest sample
                    parts.append(balance)
                options.append((self._rough(placement, parts), parts))
        # The job's own width comes first, and wins a draw.
        least = min((seconds for seconds, _ in options), default=math.inf)
        return next((option for option in options if option[0] <= (1 + _NOISE) * least), (math.inf, []))

    def _rough(self, placement: Placement, parts: list[Change]) -> float:
        change = Change.joined([placement.change, *parts])
        job = change.applied_to(self._config)
        if change.flags not in self._generations:
            self._generations[change.flags] = generation_of(job, self._decoder(job), self._demand)
        if (generation := self._generations[change.flags]) is None:
            return math.inf
        training = self._gpu_seconds / job.world_size * (1 + _HEAD_COST * (job.mtp != self._config.mtp))
        return Iteration.of(job, generation, training, 0).seconds

    def _completed(self, placement: Placement, parts: list[Change]) -> FastJob | None:
        """Without the flags that gain next to nothing, and with the trainer's fastest layout."""
        if not parts or (seconds := self._rough(placement, parts)) == math.inf:
            return None
        for part in reversed(parts[1:]):
            others = [each for each in parts if each is not part]
            gain = _WORTH_A_POLICY if part.values.keys() & _POLICY_CHANGES else _NOISE
            if part.values and (without := self._rough(placement, others)) <= (1 + gain) * seconds:
                parts, seconds = others, without
        change = Change.joined([placement.change, *parts])
        job = change.applied_to(self._config)
        # Other engines seldom need another layout.
        key = job.world_size, job.cluster.colocate, job.rollout.fully_async, job.mtp
        if key in self._layouts and (found := self._checked(change, self._layouts[key])):
            return found
        if (layout := self._layout(job)) is None:
            return None
        self._layouts[key] = layout
        return self._checked(change, layout)

    def _layout(self, job: Config) -> Change | None:
        if job.debug.debug_rollout_only:
            return Change()
        clock = training_clock(job, self._gpu, self._demand)
        found = fastest_layout(job, self._context_len, Estimator(job, self._card), clock, _KEPT)
        return found.layout if found else None

    def _checked(self, engine_change: Change, layout: Change) -> FastJob | None:
        """The job as the parser makes it of the flags, if it is legal and fits."""
        change = keeping_the_batch(self._config, Change.joined([engine_change, layout]))
        try:
            job = parse_config([*self._argv, *change.flags.split()], "plan")
        except UsageError:
            return None
        stages = Estimator(job, self._card).stages(job, Workload.of(job, self._context_len))
        if max(stage.peak for stage in stages) > self._card:
            return None
        iteration = estimate_iteration(job, self._decoder(job), self._demand, stages)
        return FastJob(change, iteration) if iteration else None

    def _decoder(self, job: Config) -> Decoder:
        key = job.engine.server_args, job.cluster.rollout_num_gpus_per_engine, job.mtp
        if key not in self._decoders:
            self._decoders[key] = Decoder(job, self._gpu, self._card, self._demand.lengths.accept_length)
        return self._decoders[key]
