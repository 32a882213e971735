"""A stream whose finished groups wait in the user's own buffer, which decides what is trained on and when."""

import asyncio
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from slimecp.errors import JobError
from slimecp.generation.groups.stream import Entry, GroupStream, StreamCalls, StreamPlan
from slimecp.generation.samples.sampler import flatten
from slimecp.sample import Group


@dataclass
class BufferItem:
    """The fields have Miles's names."""

    prompt_group: Group
    group: Group


class Buffer(Protocol):
    async def put(self, item: BufferItem) -> None: ...
    async def get(self, current_version: int | None) -> Any: ...
    def get_metrics(self) -> dict[str, float]: ...


class BufferedStream(GroupStream):
    """No deadline can be planned for a group that the buffer may keep back, so one that comes too late starts over."""

    def __init__(self, plan: StreamPlan, calls: StreamCalls, make: Callable[[Callable[..., None]], Buffer]) -> None:
        super().__init__(plan, calls)
        self._buffer = make(self._reject)
        self._is_asking = False
        self._unanswered = 0  # groups put since the buffer last gave one that could be used

    async def _store(self, entry: Entry, group: Group) -> None:
        # A buffer may drop a group without a word. That shows when nothing refers to the group any more.
        weakref.finalize(next(flatten(group)), self._soon, self._forget, entry).atexit = False
        await self._buffer.put(BufferItem(entry.prompts, group))
        self._unanswered += self._is_asking
        if self._unanswered > self._plan.batch.max_fruitless_refills * self._plan.batch.refill_groups:
            raise JobError(
                f"--custom-async-data-buffer-path gave no group to train on for the last {self._unanswered} that it "
                "got, the limit of --max-sampling-rounds"
            )

    async def _collect(self, rollout_id: int) -> list[Entry]:
        entries: list[Entry] = []
        while len(entries) < self._pace.batch_groups:
            item = await self._next_item()
            entry = self._entry_of(item.prompt_group)
            if entry is None or entry in entries:  # it was kept elsewhere, or is replayed
                entry = Entry(item.prompt_group, version=self._oldest_known(entry))
            entry.group = item.group
            if (limit := self._pace.max_staleness) is not None and self._staleness(entry, rollout_id) > limit:
                self._stale += 1
                self._set_aside(entry, "the buffer kept it beyond --max-weight-staleness")
            else:
                entries.append(entry)
                self._unanswered = 0
        return entries

    async def _next_item(self) -> Any:
        self._raise_failure()
        getting = asyncio.ensure_future(self._buffer.get(self._calls.version_label()))
        getting.add_done_callback(lambda _: self._changed.set())
        try:
            await asyncio.sleep(0)  # a buffer that has a group needs no more started
            while not getting.done():
                self._is_asking = True
                self._admit()
                self._raise_failure()
                if not self._tasks and not self._holds and not self._finished_count:
                    raise JobError("the data source ran dry, and the buffer gives no group")
                await self._wait_for_change()
            return getting.result()
        finally:
            self._is_asking = False
            getting.cancel()

    def _room(self) -> int:
        wanted = min(self._free_groups(), self._pace.batch_groups - len(self._tasks)) if self._is_asking else 0
        return max(wanted, super()._room())

    def _metrics(self, rollout_id: int, entries: list[Entry]) -> dict[str, float]:
        own = {name.removeprefix("rollout/fully_async/"): value for name, value in self._buffer.get_metrics().items()}
        return super()._metrics(rollout_id, entries) | own

    def _reject(self, prompts: Group, *_: Any, **__: Any) -> None:
        self._set_aside(self._entry_of(prompts) or Entry(prompts), "the buffer gave it back")

    def _forget(self, entry: Entry) -> None:
        if not self._stopped and not self._failure:
            self._close(entry)
            self._admit()

    def _entry_of(self, prompts: Group) -> Entry | None:
        return next((entry for entry in self._open if entry.prompts is prompts), None)

    def _oldest_known(self, entry: Entry | None) -> int:
        return entry.version if entry else min(self._version_by_label.values(), default=0)
