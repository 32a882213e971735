"""A stream whose finished groups wait in the user's own buffer, which decides what is trained on and when."""

import asyncio
import inspect
import weakref
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slimecp.errors import JobError, UsageError
from slimecp.generation.groups.oversampling import GetSamples
from slimecp.generation.groups.stream import Entry, GroupStream
from slimecp.generation.samples.sampler import Sampler
from slimecp.hooks.loading import Hook, load_hook
from slimecp.hooks.stacks import describe_exception
from slimecp.sample import Group, flatten


@dataclass
class BufferItem:
    """The fields have Miles's names."""

    prompt_group: Group
    group: Group


class BufferedStream(GroupStream):
    """No deadline can be planned for a group that the buffer may keep back, so one that comes too late starts over."""

    def __init__(self, args: Namespace, sampler: Sampler, get_samples: GetSamples) -> None:
        super().__init__(args, sampler, get_samples)
        hook = load_hook("custom_async_data_buffer_path", args.custom_async_data_buffer_path)
        self._buffer = _UsersBuffer(hook, args, self._reject)
        self._is_asking = False
        self._unanswered = 0  # groups put since the buffer last gave one that could be used

    async def _store(self, entry: Entry, group: Group) -> None:
        # Miles's contract lets a buffer drop a group without a word, and has no call that lists what it holds. Only the
        # end of all references tells a dropped group, whose place is free and whose prompt a checkpoint must not owe,
        # from one that is kept back.
        weakref.finalize(next(flatten(group)), self._soon, self._forget, entry).atexit = False
        await self._buffer.put(BufferItem(entry.prompts, group))
        self._unanswered += self._is_asking
        if self._unanswered > self._args.max_sampling_rounds * self._args.over_sampling_batch_size:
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
        getting = asyncio.ensure_future(self._buffer.get(self._version_label))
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


class _UsersBuffer:
    """Calls a buffer that was written for Miles, and names it when it fails."""

    def __init__(self, hook: Hook, args: Namespace, set_aside: Callable[..., None]) -> None:
        self._name = hook.name
        self._buffer = hook(Namespace(args=args, unused_handler_fn=set_aside))
        if missing := [method for method in ("put", "get", "get_metrics") if not hasattr(self._buffer, method)]:
            raise UsageError(f"{hook.name} lacks the methods {', '.join(missing)}")
        parameters = inspect.signature(self._buffer.get).parameters.values()
        self._takes_version = any(it.name == "current_version" or it.kind is it.VAR_KEYWORD for it in parameters)

    async def put(self, item: BufferItem) -> None:
        await self._call(self._buffer.put, item)

    async def get(self, current_version: int | None) -> Any:
        item = await self._call(self._buffer.get, **{"current_version": current_version} if self._takes_version else {})
        if not (hasattr(item, "group") and hasattr(item, "prompt_group")):
            raise JobError(f"{self._name}: get must return one of the items that put was given, not {item!r:.80}")
        return item

    def get_metrics(self) -> dict[str, float]:
        return dict(Hook(self._name, self._buffer.get_metrics)() or {})

    async def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            result = method(*arguments, **keywords)
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            raise JobError(f"{self._name} failed: {describe_exception(error)}") from error
