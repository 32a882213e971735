"""Fills a rollout's batch: start more groups than needed, filter them as they finish, abort the surplus."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from slimecp.errors import JobError
from slimecp.generation.samples.sampler import Sampler, flatten, is_cut_short
from slimecp.sample import Group, SampleError

logger = logging.getLogger(__name__)

ABORT_GRACE_SECONDS = 120.0  # for generators to return after an abort, before they are cancelled
_ABORT_REPEAT_SECONDS = 0.5
PROGRESS_SECONDS = 30.0

type _Tasks = dict[asyncio.Task[Group], Group]  # with what each was given, in the order of starting


@dataclass
class DynamicFilterOutput:
    keep: bool
    reason: str | None = None
    keep_when_insufficient: bool = False


@dataclass(frozen=True)
class BatchPlan:
    groups: int
    refill_groups: int
    max_fruitless_refills: int
    max_failed_share: float = 0.0

    def check_progress(self, drops_in_a_row: int, kept: int, batch: "Batch") -> None:
        if drops_in_a_row >= self.max_fruitless_refills * self.refill_groups:
            raise JobError(
                f"the batch cannot be filled: the last {drops_in_a_row} groups were all dropped "
                f"({self.max_fruitless_refills} rounds, the limit of --max-sampling-rounds), with {kept} of "
                f"{self.groups} kept. Drops by reason: {batch.describe_drops()}"
            )


@dataclass
class Batch:
    kept: list[Group] = field(default_factory=list)
    judged: list[Group] = field(default_factory=list)  # dropped ones too
    leftover: list[Group] = field(default_factory=list)  # unfinished, or finished after the batch was full
    filter_drops: Counter[str] = field(default_factory=Counter)
    failed: int = 0  # a plugin raised, or gave something that cannot be trained on
    aborted: int = 0  # a sample came back aborted and unscored although the batch was not full

    def sort(self) -> None:
        for groups in (self.kept, self.judged, self.leftover):
            groups.sort(key=lambda group: next(flatten(group)).index or 0)

    def drop_metrics(self) -> dict[str, float]:
        counts = {f"rollout/dynamic_filter/drop_{reason}": count for reason, count in self.filter_drops.items()}
        counts |= {"rollout/failed_groups": self.failed, "rollout/aborted_groups": self.aborted}
        return {name: count for name, count in counts.items() if count}

    def describe_drops(self) -> str:
        counts = self.filter_drops + Counter(failed=self.failed, aborted=self.aborted)
        return ", ".join(f"{reason}: {count}" for reason, count in counts.most_common()) or "none"


@dataclass
class BatchFiller:
    """Fills one batch."""

    plan: BatchPlan
    sampler: Sampler
    sampling_params: Mapping[str, Any]
    fetch: Callable[[int], list[Group]]
    judge: Callable[[Group], DynamicFilterOutput]
    abort_engines: Callable[[], None]  # blocks until they are idle
    keep_dropped: bool = False  # a dropped group can hold gigabytes, so `judged` is filled only on request

    def __post_init__(self) -> None:
        self._batch = Batch()
        self._running: _Tasks = {}
        self._started = 0
        self._drops_in_a_row = 0

    async def fill(self) -> Batch:
        self.sampler.aborted = False
        try:
            await self._sample_until_full()
            self._batch.leftover += await abort_groups(self.sampler, self._running, self.abort_engines)
        finally:
            for task in self._running:
                task.cancel()
            # Gathering takes their errors too, which asyncio would otherwise log on top of the first.
            await asyncio.wait([asyncio.gather(*self._running, return_exceptions=True)], timeout=ABORT_GRACE_SECONDS)
            self.sampler.aborted = False
        self._batch.sort()
        return self._batch

    async def _sample_until_full(self) -> None:
        batch, last_report = self._batch, time.monotonic()
        while len(batch.kept) < self.plan.groups:
            while len(batch.kept) + len(self._running) < self.plan.groups:
                self._refill()
            await asyncio.wait(self._running, timeout=PROGRESS_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for task in [task for task in self._running if task.done()]:
                if len(batch.kept) < self.plan.groups:
                    self._take(task)
            if time.monotonic() - last_report >= PROGRESS_SECONDS:
                last_report = time.monotonic()
                progress = len(batch.kept), self.plan.groups, len(self._running), batch.describe_drops()
                logger.info("Generating: %d of %d groups kept, %d running; dropped: %s", *progress)

    def _refill(self) -> None:
        self.plan.check_progress(self._drops_in_a_row, len(self._batch.kept), self._batch)
        groups = self.fetch(self.plan.refill_groups)
        if not groups:
            raise JobError(f"the data source ran dry with {len(self._batch.kept)} of {self.plan.groups} groups kept")
        self._started += len(groups)
        for group in groups:
            self._running[asyncio.create_task(self.sampler.run_group(group, self.sampling_params))] = group

    def _take(self, task: asyncio.Task[Group]) -> None:
        batch = self._batch
        is_needed = len(batch.kept) + len(self._running) <= self.plan.groups
        del self._running[task]
        self._drops_in_a_row += 1
        try:
            group = task.result()
            if is_cut_short(group):
                batch.aborted += 1
                logger.warning("Dropped group %s: a sample was aborted", next(flatten(group)).group_index)
                return
            verdict = self.judge(group)
        except SampleError as error:
            batch.failed += 1
            tolerate_failure(error, batch.failed, self._started, self.plan.max_failed_share)
            return
        if self.keep_dropped:
            batch.judged.append(group)
        if verdict.keep or (verdict.keep_when_insufficient and is_needed):
            batch.kept.append(group)
            self._drops_in_a_row = 0
        else:
            batch.filter_drops[verdict.reason or "unspecified"] += 1


async def abort_groups(sampler: Sampler, running: _Tasks, abort_engines: Callable[[], None]) -> list[Group]:
    """Ends the running groups, and returns what a later rollout can go on from."""
    sampler.aborted = True
    deadline = time.monotonic() + ABORT_GRACE_SECONDS
    # Repeated, because a request may be on its way, and a multi-turn generator may start another turn.
    while pending := [task for task in running if not task.done()]:
        overdue = time.monotonic() > deadline
        if overdue:
            logger.warning("Cancelling %d groups whose generator did not return after the abort", len(pending))
            for task in pending:
                task.cancel()
        await asyncio.to_thread(abort_engines)
        if overdue:
            break
        await asyncio.wait(pending, timeout=_ABORT_REPEAT_SECONDS)
    leftover = []
    for task, given in running.items():
        if not task.done() or task.cancelled():
            continue
        if error := task.exception():  # many generators are not written for an empty, aborted reply
            logger.warning("Discarded a surplus group: %s", error)
        else:
            leftover.append(sampler.carry_over(given or task.result(), task.result()))
    return leftover


def tolerate_failure(error: SampleError, failed: int, started: int, max_share: float) -> None:
    """Logs the error of a dropped group, or raises once more than the allowed share has failed."""
    if failed > max_share * started:
        raise JobError(
            f"{error}\n{failed} of {started} groups failed, and --max-failed-group-share is {max_share:g}"
        ) from error
    logger.warning("Dropped a group: %s", error)
