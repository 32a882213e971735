"""Keeps groups generating across rollouts and weight syncs. A rollout takes the oldest ones that have finished."""

import asyncio
import logging
import math
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

from slimecp.errors import JobError
from slimecp.generation.groups.judge import Batch, Judge, Verdict
from slimecp.generation.groups.oversampling import GetSamples, fetch_groups
from slimecp.generation.groups.pacing import Pace
from slimecp.generation.metrics import Metrics, prefixed
from slimecp.generation.samples.sampler import Sampler, without_response
from slimecp.sample import Group, Sample, SampleError, flatten

logger = logging.getLogger(__name__)

_RECHECK_SECONDS = 30.0
_MOST_RETRIES = 3  # some generators abort a certain prompt every time


@dataclass(eq=False)
class Entry:
    prompts: Group  # as the data source gave them; a copy is generated
    retries: int = 0
    version: int = 0  # of the engines' weights when it started
    places: int = 0  # among the running samples
    is_finished: bool = False
    group: Group = field(default_factory=list)


class GroupStream:
    """It starts at the first `take`, and works on that call's event loop. The other methods are for any thread."""

    def __init__(self, args: Namespace, sampler: Sampler, get_samples: GetSamples) -> None:
        self._args, self._sampler, self._get_samples = args, sampler, get_samples
        self._judge = Judge(args, sampler.solved)
        # Under --num-epoch, no prompt of a further epoch may take the place of a slow one.
        last_rollout = args.num_rollout - 1 if args.num_epoch else math.inf
        self._pace = Pace(
            args.rollout_batch_size, args.max_weight_staleness, args.update_weights_interval, last_rollout
        )
        self._group_size: int = args.n_samples_per_prompt
        self._places = max(1, args.async_max_concurrent_samples // self._group_size) * self._group_size
        self._most_waiting = int(max(args.async_data_buffer_capacity_factor, 1) * args.rollout_batch_size)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None

        self.lock = threading.RLock()  # for the data source, and for moving an entry between these three
        self._queued: deque[Entry] = deque()  # to start before any new prompt
        self._open: dict[Entry, None] = {}  # running or finished, in order of starting
        self._taken: dict[int, list[Entry]] = {}  # by rollout, while a checkpoint from before it may still be saved
        self._holds = 0
        self._stopped = False

        self._version = self._next_rollout = self._busy_places = self._finished_count = 0
        self._version_by_label: dict[int, int] = {}
        self._ended = self._stale = 0  # since the last take

    @property
    def has_started(self) -> bool:
        return self._loop is not None

    @property
    def is_running(self) -> bool:
        return self.has_started and not self._stopped

    async def take(self, rollout_id: int) -> tuple[Batch, Metrics]:
        self._next_rollout = rollout_id
        if not self.has_started:
            self._loop = asyncio.get_running_loop()
            self._adopt_version(rollout_id, self._version_label)
        entries = await self._collect(rollout_id)
        with self.lock:
            self._taken = {each: taken for each, taken in self._taken.items() if each >= rollout_id - 1}
            self._taken[rollout_id] = entries
            for entry in entries:
                self._close(entry)
        metrics = prefixed("rollout/fully_async/", self._metrics(rollout_id, entries))
        batch, self._judge.batch = self._judge.batch, Batch()
        self._ended = self._stale = 0
        for entry in entries:
            batch.kept.append(entry.group)
            entry.group = []
        batch.sort()
        self._next_rollout = rollout_id + 1
        self._admit()
        return batch, metrics

    def weights_updated(self, rollouts_trained: int) -> None:
        self._soon(self._adopt_version, rollouts_trained, self._version_label)

    def give_back(self, groups: list[Group]) -> None:
        with self.lock:
            self._queued += map(Entry, groups)

    def untrained(self, rollout_id: int) -> list[Group]:
        """The prompts that the data source has given out, and that are not used up once that rollout is trained."""
        with self.lock:
            later = [entry for each, taken in self._taken.items() if each > rollout_id for entry in taken]
            return [entry.prompts for entry in (*later, *self._open, *self._queued)]

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Meanwhile no group starts, and the data source is left alone."""
        with self.lock:
            self._holds += 1
        try:
            yield
        finally:
            with self.lock:
                self._holds -= 1
            self._soon(self._admit)

    def stop(self) -> None:
        """Cancels what is running. Those prompts stay untrained."""
        with self.lock:
            self._stopped = True
        self._soon(self._cancel)

    @property
    def _version_label(self) -> int | None:
        """What the engines now call their weights."""
        return self._sampler.engines.weight_version if self._sampler.engines else None

    async def _collect(self, rollout_id: int) -> list[Entry]:
        self._admit()
        while True:
            self._raise_failure()
            chosen = [entry for entry in self._open if entry.is_finished][: self._pace.batch_groups]
            if len(chosen) == self._pace.batch_groups:
                leaving = set(chosen)
                if self._pace.can_wait(rollout_id + 1, (each.version for each in self._open if each not in leaving)):
                    return chosen
            elif not self._tasks and not self._holds:
                raise JobError(f"the data source ran dry with {len(chosen)} of {self._pace.batch_groups} groups kept")
            await self._wait_for_change()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        remark = self._judge.batch.drops_so_far()
        if self._finished_count >= self._pace.batch_groups:
            remark += "; older ones must be trained on now to keep --max-weight-staleness"
        self._sampler.activity.note_groups(self._finished_count, self._pace.batch_groups, remark)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), _RECHECK_SECONDS)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
        if self._stopped:
            raise JobError("the rollout was cancelled")

    def _adopt_version(self, rollouts_trained: int, label: int | None) -> None:
        self._version = self._pace.version(rollouts_trained)
        if label is not None:
            self._version_by_label[label] = self._version
        self._admit()

    def _admit(self) -> None:
        with self.lock, self._failing():
            while not (self._stopped or self._holds or self._failure) and (count := self._room()) > 0:
                if not self._queued:
                    self._queued += map(Entry, fetch_groups(self._args, self._get_samples, count) or ())
                if not self._queued:
                    break
                self._start(self._queued.popleft())
        self._changed.set()

    def _room(self) -> int:
        """How many more groups may start."""
        if self._finished_count >= self._most_waiting:
            return 0
        paced = self._pace.places(self._next_rollout, self._pace.deadline(self._version)) - len(self._open)
        return int(min(paced, self._free_groups()))

    def _free_groups(self) -> int:
        return (self._places - self._busy_places) // self._group_size

    def _start(self, entry: Entry) -> None:
        entry.version, entry.places = self._version, self._group_size
        self._open[entry] = None
        self._busy_places += entry.places
        task = asyncio.create_task(self._produce(entry))
        self._tasks.add(task)
        task.add_done_callback(partial(self._after_group, entry))

    async def _produce(self, entry: Entry) -> None:
        with self._failing():
            ended = await self._run(entry)
            started = max(self._pace.batch_groups, self._ended + len(self._tasks))
            # As in a single batch, the surplus of --over-sampling-batch-size is what a filter with a fallback may drop.
            is_needed = self._judge.batch.spared >= self._args.over_sampling_batch_size - self._pace.batch_groups
            verdict = self._judge.verdict(ended, started, is_needed)
            if verdict is Verdict.KEPT and not isinstance(ended, SampleError):
                entry.is_finished = True
                self._finished_count += 1
                await self._store(entry, ended)
                return
            if verdict is Verdict.ABORTED:
                self._set_aside(entry, "a sample was aborted")
            else:
                self._close(entry)
            self._judge.check_progress(self._finished_count)

    async def _run(self, entry: Entry) -> Group | SampleError:
        group, params = self._fresh_copy(entry.prompts), self._sampler.sampling_params
        try:
            return await self._sampler.run_group(group, params, after_episode=partial(self._after_sample, entry))
        except SampleError as error:
            return error

    async def _store(self, entry: Entry, group: Group) -> None:
        entry.group = group

    def _set_aside(self, entry: Entry, reason: str) -> None:
        again = self._args.async_unused_samples_handler == "retry" and entry.retries < _MOST_RETRIES
        with self.lock:
            self._close(entry)
            if again:
                self._queued.append(Entry(entry.prompts, entry.retries + 1))
        action = "Restarting" if again else "Dropped"
        logger.warning("%s group %s: %s", action, next(flatten(entry.prompts)).group_index, reason)

    def _close(self, entry: Entry) -> None:
        with self.lock:
            if entry in self._open:
                del self._open[entry]
                self._finished_count -= entry.is_finished

    def _after_sample(self, entry: Entry) -> None:
        # The last place goes with the group, once it is judged.
        if self._args.rollout_submission_granularity == "sample" and entry.places > 1:
            entry.places -= 1
            self._busy_places -= 1
            self._admit()

    def _after_group(self, entry: Entry, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._busy_places -= entry.places
        entry.places = 0
        self._ended += 1
        if task.cancelled():
            self._failure = self._failure or JobError("the rollout was cancelled")
        self._admit()

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        for entry in self._open:
            entry.group = []
        self._changed.set()

    def _fresh_copy(self, prompts: Group) -> Group:
        group = copied(prompts)
        if self._pace.max_staleness is None:
            return group
        # What --partial-rollout left in a checkpoint's buffer has no known age.
        begun = [next((each for each in flatten([episode]) if each.weight_versions), None) for episode in group]
        return [without_response(sample) if sample else episode for sample, episode in zip(begun, group, strict=True)]

    def _metrics(self, rollout_id: int, entries: list[Entry]) -> Metrics:
        waiting = [entry for entry in self._open if entry.is_finished]
        metrics: Metrics = {
            "queue_size": len(waiting),
            "running_groups": len(self._open) - len(waiting),
            "aborted_groups_filtered": self._judge.batch.aborted,
            "stale_groups_filtered": self._stale,
        }
        for prefix, members in (("", entries), ("buffer_", waiting)):
            ages = [self._staleness(entry, rollout_id) for entry in members] or [0]
            metrics |= {f"{prefix}avg_staleness": fmean(ages), f"{prefix}max_staleness": max(ages)}
        return metrics

    def _staleness(self, entry: Entry, rollout_id: int) -> int:
        """Of the oldest token: by the engines' own record where the generator kept it, else by the group's start."""
        labels = {str(label) for sample in flatten(entry.group) for label in sample.weight_versions[:1] or ["none"]}
        known = (self._version_by_label.get(int(each)) if each.isdecimal() else None for each in labels)
        oldest = min((entry.version if version is None else version for version in known), default=entry.version)
        return self._pace.version(rollout_id) - oldest

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """Keeps the first error for `take` to raise."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def _soon(self, call: Callable[..., None], *arguments: Any) -> None:
        if self._loop:
            with suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(call, *arguments)


def copied(value: Any) -> Any:
    """Unlike deepcopy, it shares objects of unknown classes, which may be clients or locks."""
    if isinstance(value, Sample):
        return Sample.from_dict(copied(value.to_dict()))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if type(value) is list else value
