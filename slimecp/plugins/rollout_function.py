"""The built-in rollout function, and its parts under the names that slime gives them."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from slimecp.generation import event_loop
from slimecp.generation.evaluation import EvalOutcome, evaluate
from slimecp.generation.metrics import Metrics
from slimecp.generation.oversampling import Batch, BatchFiller
from slimecp.generation.sampler import Episode, Group, flatten, gather_or_cancel
from slimecp.plugins.data_source import DataSource
from slimecp.plugins.filters import Judge
from slimecp.plugins.hooks import configured_hook
from slimecp.plugins.state import GenerateState
from slimecp.plugins.streaming import batch_plan, fetch_groups, open_stream
from slimecp.sample import Sample, SampleStatus


@dataclass
class RolloutFnTrainOutput:
    samples: list[Any]  # groups, or any nesting of samples
    metrics: dict[str, Any] | None = None


@dataclass
class RolloutFnEvalOutput:
    data: dict[str, dict[str, Any]]  # by set: "rewards", and optionally "truncated" and "samples"
    metrics: dict[str, Any] | None = None


async def generate(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    return await GenerateState(args).generate_through_router(sample, sampling_params)


async def generate_and_rm(
    args: Namespace, sample: Sample, sampling_params: dict[str, Any], evaluation: bool = False
) -> Episode:
    return await GenerateState(args).sampler.run_episode(sample, sampling_params, evaluation)


async def generate_and_rm_group(
    args: Namespace, group: Group, sampling_params: dict[str, Any], evaluation: bool = False
) -> Group:
    return await GenerateState(args).sampler.run_group(group, sampling_params, evaluation)


def generate_rollout(
    args: Namespace, rollout_id: int, data_source: DataSource, evaluation: bool = False
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    if evaluation:
        return _evaluate(args)
    if getattr(args, "fully_async", False):
        return generate_rollout_fully_async(args, rollout_id, data_source)
    state, judge = GenerateState(args), Judge(args)
    fetch, keep_dropped = partial(fetch_groups, args, data_source), bool(args.rollout_all_samples_process_path)
    filler = BatchFiller(
        batch_plan(args), state.sampler, state.sampling_params, fetch, judge, state.abort_engines, keep_dropped
    )
    batch = event_loop.run(filler.fill())
    if args.partial_rollout and batch.leftover:
        for sample in flatten(batch.leftover):
            if sample.response:
                sample.metadata.setdefault("start_rollout_id", rollout_id)
        data_source.add_samples(batch.leftover)
    return _finish(args, batch, data_source.get_samples, judge.take_metrics())


def generate_rollout_fully_async(
    args: Namespace, rollout_id: int, data_buffer: DataSource, evaluation: bool = False
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    if evaluation:
        return _evaluate(args)
    stream = open_stream(args, data_buffer)
    batch, metrics = event_loop.run(stream.take(rollout_id))

    def get_samples(count: int) -> list[Group]:
        with stream.lock:
            return data_buffer.get_samples(count)

    return _finish(args, batch, get_samples, metrics)


def _finish(args: Namespace, batch: Batch, get_samples: Callable[[int], Any], metrics: Metrics) -> RolloutFnTrainOutput:
    if sample_filter := configured_hook(args, "rollout_sample_filter_path"):
        sample_filter(args, batch.kept)
    if process_all := configured_hook(args, "rollout_all_samples_process_path"):
        process_all(args, batch.judged, get_samples)
    return RolloutFnTrainOutput(batch.kept, batch.drop_metrics() | metrics)


def _evaluate(args: Namespace) -> RolloutFnEvalOutput:
    state = GenerateState(args)
    evaluations = (evaluate(eval_set, state.sampler, args.max_failed_group_share) for eval_set in state.eval_sets)
    outcomes: list[EvalOutcome] = event_loop.run(gather_or_cancel(evaluations))
    data, metrics = {}, {}
    key = args.eval_reward_key
    for eval_set, outcome in zip(state.eval_sets, outcomes, strict=True):
        data[eval_set.name] = {
            "rewards": [sample.reward[key] if key else sample.reward for sample in outcome.samples],
            "truncated": [sample.status is SampleStatus.TRUNCATED for sample in outcome.samples],
            "samples": outcome.samples,
        }
        if outcome.failed_groups:
            metrics[f"eval/{eval_set.name}/failed_groups"] = outcome.failed_groups
    return RolloutFnEvalOutput(data, metrics)
