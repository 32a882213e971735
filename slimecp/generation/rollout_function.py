"""The built-in rollout function, and its parts under the names that slime gives them."""

import asyncio
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slimecp.data.source import DataSource
from slimecp.generation.evaluation import EvalSet, evaluate
from slimecp.generation.groups.judge import Batch
from slimecp.generation.groups.oversampling import BatchFiller, GetSamples
from slimecp.generation.metrics import Metrics
from slimecp.generation.samples import generator
from slimecp.generation.state import GenerateState
from slimecp.hooks.args import complete_args
from slimecp.hooks.loading import configured_hook
from slimecp.sample import Episode, Group, Sample, SampleStatus, flatten
from slimecp.system import event_loop
from slimecp.system.event_loop import gather_or_cancel


@dataclass
class RolloutFnTrainOutput:
    samples: list[Any]  # groups, or any nesting of samples
    metrics: dict[str, Any] | None = None


@dataclass
class RolloutFnEvalOutput:
    data: dict[str, dict[str, Any]]  # by set: "rewards", and optionally "truncated" and "samples"
    metrics: dict[str, Any] | None = None


async def generate(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    state = GenerateState(args)
    return await generator.generate(state.args, state.tokenizer, sample, sampling_params)


async def generate_and_rm(
    args: Namespace, sample: Sample, sampling_params: dict[str, Any], evaluation: bool = False
) -> Episode:
    return await GenerateState(args).run_episode(sample, sampling_params, evaluation)


async def generate_and_rm_group(
    args: Namespace, group: Group, sampling_params: dict[str, Any], evaluation: bool = False
) -> Group:
    return await GenerateState(args).run_group(group, sampling_params, evaluation)


def generate_rollout(
    args: Namespace, rollout_id: int, data_source: DataSource, evaluation: bool = False
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    args = complete_args(args)
    if evaluation:
        return event_loop.run(evaluate_sets(args))
    if args.fully_async:
        return generate_rollout_fully_async(args, rollout_id, data_source)
    batch = event_loop.run(_fill(args, rollout_id, data_source.get_samples))
    if batch.leftover:
        data_source.add_samples(batch.leftover)
    return _finish(args, batch, data_source.get_samples)


async def generate_rollout_async(
    args: Namespace, rollout_id: int, data_source: GetSamples
) -> tuple[RolloutFnTrainOutput, list[Group]]:
    """`data_source` is a source's `get_samples`. The second result is for its `add_samples`."""
    args = complete_args(args)
    batch = await _fill(args, rollout_id, data_source)
    return await asyncio.to_thread(_finish, args, batch, data_source), batch.leftover


async def _fill(args: Namespace, rollout_id: int, get_samples: GetSamples) -> Batch:
    batch = await BatchFiller(args, GenerateState(args), get_samples).fill()
    batch.leftover = carried_over(args, rollout_id, batch.leftover)
    return batch


def carried_over(args: Namespace, rollout_id: int, leftover: list[Group]) -> list[Group]:
    if not args.partial_rollout:
        return []
    for sample in flatten(leftover):
        if sample.response:
            sample.metadata.setdefault("start_rollout_id", rollout_id)
    return leftover


def generate_rollout_fully_async(
    args: Namespace, rollout_id: int, data_buffer: DataSource, evaluation: bool = False
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    args = complete_args(args)
    if evaluation:
        return event_loop.run(evaluate_sets(args))
    stream = GenerateState(args).open_stream(args, data_buffer)
    batch, metrics = event_loop.run(stream.take(rollout_id))

    def get_samples(count: int) -> list[Group]:
        with stream.lock:
            return data_buffer.get_samples(count)

    return _finish(args, batch, get_samples, metrics)


def _finish(
    args: Namespace, batch: Batch, get_samples: GetSamples, metrics: Metrics | None = None
) -> RolloutFnTrainOutput:
    if sample_filter := configured_hook(args, "rollout_sample_filter_path"):
        sample_filter(args, batch.kept)
    if process_all := configured_hook(args, "rollout_all_samples_process_path"):
        process_all(args, batch.judged, get_samples)
    GenerateState(args).dropped = batch.dropped
    return RolloutFnTrainOutput(batch.kept, batch.metrics() | (metrics or {}))


async def evaluate_sets(args: Namespace, eval_sets: Sequence[EvalSet] | None = None) -> RolloutFnEvalOutput:
    """By default, those that the flags name."""
    args, state = complete_args(args), GenerateState(args)
    eval_sets = state.eval_sets if eval_sets is None else eval_sets
    outcomes = await gather_or_cancel(evaluate(each, state, args.max_failed_group_share) for each in eval_sets)
    data, metrics = {}, {}
    key = args.eval_reward_key
    for eval_set, outcome in zip(eval_sets, outcomes, strict=True):
        data[eval_set.name] = {
            "rewards": [sample.reward[key] if key else sample.reward for sample in outcome.samples],
            "truncated": [sample.status is SampleStatus.TRUNCATED for sample in outcome.samples],
            "samples": outcome.samples,
        }
        if outcome.failed_groups:
            metrics[f"eval/{eval_set.name}/failed_groups"] = outcome.failed_groups
    return RolloutFnEvalOutput(data, metrics)
