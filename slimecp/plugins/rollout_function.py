"""The built-in rollout function, and its parts under the names that slime gives them."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from slimecp.errors import JobError
from slimecp.generation import event_loop
from slimecp.generation.evaluation import EvalOutcome, evaluate
from slimecp.generation.oversampling import Batch, BatchFiller, BatchPlan
from slimecp.generation.sampler import Episode, Group, flatten, gather_or_cancel
from slimecp.plugins.data_source import DataSource
from slimecp.plugins.filters import Judge
from slimecp.plugins.hooks import configured_hook, describe_exception
from slimecp.plugins.state import GenerateState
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
    judge = Judge(args)
    batch = _fill_batch(args, data_source, judge)
    if args.partial_rollout and batch.leftover:
        for sample in flatten(batch.leftover):
            if sample.response:
                sample.metadata.setdefault("start_rollout_id", rollout_id)
        data_source.add_samples(batch.leftover)
    if sample_filter := configured_hook(args, "rollout_sample_filter_path"):
        sample_filter(args, batch.kept)
    if process_all := configured_hook(args, "rollout_all_samples_process_path"):
        process_all(args, batch.judged, data_source.get_samples)
    return RolloutFnTrainOutput(batch.kept, batch.drop_metrics() | judge.take_metrics())


def _fill_batch(args: Namespace, data_source: DataSource, judge: Judge) -> Batch:
    state = GenerateState(args)

    def fetch(count: int) -> list[Group]:
        try:
            return data_source.get_samples(count)
        except Exception as error:
            raise JobError(f"--data-source-path {args.data_source_path} failed: {describe_exception(error)}") from error

    plan = BatchPlan(
        args.rollout_batch_size, args.over_sampling_batch_size, args.max_sampling_rounds, args.max_failed_group_share
    )
    keep_dropped = bool(args.rollout_all_samples_process_path)
    filler = BatchFiller(plan, state.sampler, state.sampling_params, fetch, judge, state.abort_engines, keep_dropped)
    return event_loop.run(filler.fill())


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
