"""Searches for the fastest flags that keep a job's peak under a limit. None of them shortens the context."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any

from slimecp.config import Config
from slimecp.config.checks import training_problems
from slimecp.config.layout_checks import layout_problems
from slimecp.config.lora import lora_problems
from slimecp.planner.changes import AUTO_RECOMPUTE, Change, keeping_the_batch, layouts, levers, wider_engines
from slimecp.planner.engine_cache import engines_hold_a_sample
from slimecp.planner.estimate import Estimator, StagePlan
from slimecp.planner.hardware import gpu_of
from slimecp.planner.step_time import Clock, batch_is_given
from slimecp.planner.workload import Workload

_MOST_SUGGESTIONS = 4
_MOST_OTHER_LAYOUTS = 2
_MOST_DOUBLINGS = 6  # of the number of GPUs
_LORA = Change(0, {"lora_rank": 32, "target_modules": ("all-linear",)})
_NOISE = 0.01  # the time model cannot tell layouts this close apart


@dataclass(frozen=True)
class Suggestion:
    flags: str  # to append to the command line
    peak: int
    seconds: float = 0  # of a step, by the time model
    caveat: str = ""
    layout: Change = field(default_factory=Change, compare=False)  # the part of the flags that the search chose

    @property
    def aside(self) -> str:
        return f"  # {self.caveat}" if self.caveat else ""


def suggest(config: Config, context_len: int, estimator: Estimator, limit: int) -> list[Suggestion]:
    """Fastest first, and each enough by itself. Some keep the layout, if any can. More GPUs are the last resort."""
    return _with_engines(
        config, context_len, estimator.capacity, lambda job: _for_trainer(job, context_len, estimator, limit)
    )


def _with_engines(
    config: Config, context_len: int, card: int, for_trainer: Callable[[Config], list[Suggestion]]
) -> list[Suggestion]:
    """Each begins with the narrowest engines that hold a sample."""
    for engines in wider_engines(config):
        if engines_hold_a_sample(job := engines.applied_to(config), context_len, card):
            return [replace(each, flags=f"{engines.flags} {each.flags}".strip()) for each in for_trainer(job)]
    return []


def _for_trainer(config: Config, context_len: int, estimator: Estimator, limit: int) -> list[Suggestion]:
    search = _Search(config, context_len, estimator, limit)
    own = sorted(islice(search.enough(Change()), _MOST_SUGGESTIONS), key=lambda each: each.seconds)
    for doublings in range(_MOST_DOUBLINGS + 1):
        others = search.fastest((each for each in layouts(config, doublings) if each.values), _MOST_OTHER_LAYOUTS)
        if found := own[: _MOST_SUGGESTIONS - len(others)] + others:
            return sorted(found, key=lambda each: each.seconds)
    return []


def suggest_lora(config: Config, context_len: int, capacity: int) -> list[Suggestion]:
    """The fastest way to fit with adapters on the job's own GPUs, if there is one."""
    adapted = _LORA.applied_to(config)
    if config.lora.lora_rank or any(lora_problems(adapted)):
        return []

    def for_trainer(job: Config) -> list[Suggestion]:
        search = _Search(job, context_len, Estimator(job, capacity), capacity)
        return [*islice(search.enough(Change()), 1)] or search.fastest(layouts(job, 0), 1)

    found = _with_engines(adapted, context_len, capacity, for_trainer)
    caveat = "changes what is trained: only low-rank adapters, on a frozen model"
    return [replace(each, flags=f"{_LORA.flags} {each.flags}".strip(), caveat=caveat) for each in found]


def fastest_layout(
    config: Config, context_len: int, estimator: Estimator, clock: Clock | None = None, kept: Collection[str] = ()
) -> Suggestion | None:
    """On the job's own GPUs, with the `kept` settings left alone.

    Its flags are empty if the job is that already. None if nothing fits.
    """
    parallel, search = config.parallel, _Search(config, context_len, estimator, estimator.capacity, clock, kept)

    def at_its_best(layout: Change) -> Change:
        split = layout.values.get("tensor_model_parallel_size", parallel.tensor_model_parallel_size) > 1
        values: dict[str, Any] = {"sequence_parallel": True} if split and not parallel.sequence_parallel else {}
        values |= AUTO_RECOMPUTE if parallel.recompute_granularity not in (None, "auto") else {}
        return Change.joined([layout, Change(0, values)])

    best = next(iter(search.fastest(map(at_its_best, layouts(config, 0)), 1)), None)
    given = next(search.enough(Change()), None) if _legal(config) else None
    return given if given and (not best or given.seconds <= (1 + _NOISE) * best.seconds) else best


class _Search:
    def __init__(
        self,
        config: Config,
        context_len: int,
        estimator: Estimator,
        limit: int,
        clock: Clock | None = None,
        kept: Collection[str] = (),
    ) -> None:
        self._config, self._context_len, self._estimator, self._limit = config, context_len, estimator, limit
        self._clock, self._kept = clock or Clock(config, gpu_of(config)), kept

    def fastest(self, candidates: Iterable[Change], count: int) -> list[Suggestion]:
        """Layouts are tried in the order of their time without recomputation, until that alone rules out the rest."""
        arranged = ((each, each.applied_to(self._config)) for each in candidates)
        bounds = [(self._clock.step(job, self._context_len).seconds, each) for each, job in arranged if _legal(job)]
        found: list[Suggestion] = []
        for bound, layout in sorted(bounds, key=lambda pair: pair[0]):
            if len(found) == count and bound >= (1 - _NOISE) * found[-1].seconds:
                break
            found = sorted([*found, *islice(self.enough(layout), 1)], key=lambda each: each.seconds)[:count]
        return found

    def enough(self, layout: Change) -> Iterator[Suggestion]:
        """The layout with each least set of other settings that is enough, the mildest first."""
        arranged = layout.applied_to(self._config)
        ladders = [[Change(), *steps] for steps in levers(arranged, self._context_len) if steps]
        ladders = [steps for steps in ladders if steps[-1].values.keys().isdisjoint(self._kept)]
        utmost = [steps[-1] for steps in ladders]

        def fits(changes: list[Change]) -> bool:
            return self._fitting(Change.joined(changes).applied_to(arranged)) is not None

        if found := self._suggestion(layout):
            yield found
            return
        if not fits(utmost):
            return
        for index, steps in enumerate(ladders):  # a step that fails with all else at its utmost need not be tried again
            while len(steps) > 1 and not fits([*utmost[:index], steps[0], *utmost[index + 1 :]]):
                del steps[0]
        enough: list[tuple[int, ...]] = []
        positions = product(*(range(len(steps)) for steps in ladders))
        for position in sorted(positions, key=lambda at: sum(s[i].cost for s, i in zip(ladders, at, strict=True))):
            if any(all(now >= then for now, then in zip(position, earlier, strict=True)) for earlier in enough):
                continue
            if found := self._suggestion(Change.joined([layout, *map(list.__getitem__, ladders, position)])):
                enough.append(position)
                yield found

    def _suggestion(self, change: Change) -> Suggestion | None:
        config = change.applied_to(self._config)
        if (stages := self._fitting(config)) is None:
            return None
        seconds = self._clock.step(config, self._context_len, stages).seconds
        flags = keeping_the_batch(self._config, change).flags
        return Suggestion(flags, max(each.peak for each in stages), seconds, layout=change)

    def _fitting(self, config: Config) -> list[StagePlan] | None:
        stages = self._estimator.stages(config, Workload.of(config, self._context_len))
        return stages if max(stage.peak for stage in stages) <= self._limit else None


def _legal(config: Config) -> bool:
    if not batch_is_given(config):  # it then follows the layout
        batch = config.parallel.micro_batch_size * config.data_parallel_size
        sizes = {"global_batch_size": batch, "rollout_batch_size": batch, "n_samples_per_prompt": 1}
        config = Change(0, sizes | {"num_steps_per_rollout": 1}).applied_to(config)
    return not (any(layout_problems(config)) or any(training_problems(config)))
