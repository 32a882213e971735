"""Fills a rollout's batch: start more groups than needed, filter them as they finish, abort the surplus."""

import asyncio
import logging
import time
from argparse import Namespace
from collections.abc import Callable

from slimecp.errors import JobError
from slimecp.generation.groups.judge import Batch, Judge, Verdict
from slimecp.generation.samples.sampler import Sampler
from slimecp.hooks.stacks import describe_exception
from slimecp.sample import Group, SampleError, flatten

logger = logging.getLogger(__name__)

ABORT_GRACE_SECONDS = 120.0  # for generators to return after an abort, before they are cancelled
_ABORT_REPEAT_SECONDS = 0.5

type GetSamples = Callable[[int], list[Group]]
type _Tasks = dict[asyncio.Task[Group], Group]  # with what each was given, in the order of starting


class BatchFiller:
    """Fills one batch. `get_samples` is the data source's."""

    def __init__(self, args: Namespace, sampler: Sampler, get_samples: GetSamples) -> None:
        self._args, self._sampler, self._get_samples = args, sampler, get_samples
        self._judge = Judge(args, sampler.solved)
        self._batch, self._wanted = self._judge.batch, args.rollout_batch_size
        self._running: _Tasks = {}
        self._started = 0

    async def fill(self) -> Batch:
        self._sampler.aborted = False
        try:
            await self._sample_until_full()
            self._batch.leftover += await abort_groups(self._sampler, self._running)
        finally:
            for task in self._running:
                task.cancel()
            # Gathering takes their errors too, which asyncio would otherwise log on top of the first.
            await asyncio.wait([asyncio.gather(*self._running, return_exceptions=True)], timeout=ABORT_GRACE_SECONDS)
            self._sampler.aborted = False
        self._batch.sort()
        return self._batch

    async def _sample_until_full(self) -> None:
        batch = self._batch
        while len(batch.kept) < self._wanted:
            while len(batch.kept) + len(self._running) < self._wanted:
                self._refill()
            self._sampler.activity.note_groups(len(batch.kept), self._wanted, batch.drops_so_far())
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            for task in [task for task in self._running if task.done()]:
                if len(batch.kept) < self._wanted:
                    self._take(task)

    def _refill(self) -> None:
        self._judge.check_progress(len(self._batch.kept))
        groups = fetch_groups(self._args, self._get_samples, self._args.over_sampling_batch_size)
        if not groups:
            raise JobError(f"the data source ran dry with {len(self._batch.kept)} of {self._wanted} groups kept")
        self._started += len(groups)
        for group in groups:
            self._running[asyncio.create_task(self._sampler.run_group(group, self._sampler.sampling_params))] = group

    def _take(self, task: asyncio.Task[Group]) -> None:
        is_needed = len(self._batch.kept) + len(self._running) <= self._wanted
        given, error = self._running.pop(task), task.exception()
        verdict = self._judge.verdict(
            error if isinstance(error, SampleError) else task.result(), self._started, is_needed
        )
        if verdict is Verdict.KEPT:
            self._batch.kept.append(task.result())
        elif verdict is Verdict.ABORTED:
            logger.warning("Dropped group %s: a sample was aborted", next(flatten(given)).group_index)


def fetch_groups(args: Namespace, get_samples: GetSamples, count: int) -> list[Group]:
    try:
        return get_samples(count)
    except Exception as error:
        raise JobError(f"--data-source-path {args.data_source_path} failed: {describe_exception(error)}") from error


async def abort_groups(sampler: Sampler, running: _Tasks) -> list[Group]:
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
        await asyncio.to_thread(sampler.abort_engines)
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
