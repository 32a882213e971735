"""Builds the stream of groups from the flags, with the user's filter, data source and buffer."""

import inspect
import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from slimecp.data.source import DataSource
from slimecp.errors import JobError, UsageError
from slimecp.generation.groups.filters import Judge
from slimecp.generation.groups.oversampling import BatchPlan
from slimecp.generation.groups.pacing import Pace
from slimecp.generation.groups.stream import GroupStream, StreamCalls, StreamPlan
from slimecp.generation.groups.stream_buffer import BufferedStream, BufferItem
from slimecp.generation.state import GenerateState
from slimecp.hooks.loading import Hook, configured_hook, describe_exception
from slimecp.sample import Group


def batch_plan(args: Namespace) -> BatchPlan:
    return BatchPlan(
        args.rollout_batch_size, args.over_sampling_batch_size, args.max_sampling_rounds, args.max_failed_group_share
    )


def fetch_groups(args: Namespace, data_source: DataSource, count: int) -> list[Group]:
    try:
        return data_source.get_samples(count)
    except Exception as error:
        raise JobError(f"--data-source-path {args.data_source_path} failed: {describe_exception(error)}") from error


def open_stream(args: Namespace, data_source: DataSource) -> GroupStream:
    """The job's one stream, which the first call makes."""
    state = GenerateState(args)
    if state.stream is None:
        judge = Judge(args)
        calls = StreamCalls(
            fetch=partial(fetch_groups, args, data_source),
            run_group=lambda group, ended: state.sampler.run_group(group, state.sampling_params, after_episode=ended),
            judge=judge,
            version_label=lambda: getattr(state.engines, "weight_version", None),
            take_metrics=judge.take_metrics,
        )
        state.stream = _make_stream(args, calls)
    return state.stream


def _make_stream(args: Namespace, calls: StreamCalls) -> GroupStream:
    groups, size = args.rollout_batch_size, args.n_samples_per_prompt
    # Under --num-epoch, no prompt of a further epoch may take the place of a slow one.
    last_rollout = args.num_rollout - 1 if args.num_epoch else math.inf
    plan = StreamPlan(
        batch=batch_plan(args),
        pace=Pace(groups, args.max_weight_staleness, args.update_weights_interval, last_rollout),
        group_size=size,
        running_groups=max(1, args.async_max_concurrent_samples // size),
        waiting_groups=int(args.async_data_buffer_capacity_factor * groups),
        refills_by_sample=args.rollout_submission_granularity == "sample",
        retries_unused=args.async_unused_samples_handler == "retry",
        keep_dropped=bool(args.rollout_all_samples_process_path),
    )
    if hook := configured_hook(args, "custom_async_data_buffer_path"):
        return BufferedStream(plan, calls, partial(_UsersBuffer, hook, args))
    return GroupStream(plan, calls)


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
