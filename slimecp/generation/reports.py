"""The metrics of a rollout and of an evaluation, unless the user's log function takes over."""

import statistics
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

from slimecp.episodes import episode_values
from slimecp.errors import JobError
from slimecp.generation import metrics
from slimecp.generation.metrics import Metrics, prefixed
from slimecp.generation.rollout_function import RolloutFnEvalOutput
from slimecp.hooks.loading import configured_hook
from slimecp.packing.fields import is_finite_number
from slimecp.sample import Sample


def rollout_metrics(
    args: Namespace, rollout_id: int, samples: list[Sample], extra: Mapping[str, Any] | None, seconds: float
) -> Metrics:
    log = configured_hook(args, "custom_rollout_log_function_path")
    if log and log(rollout_id, args, samples, extra, seconds):
        return {}
    groups = _reward_groups(args, samples)
    report = dict(extra or {}) | prefixed("rollout/", _sample_metrics(args, samples, groups))
    report |= prefixed("rollout/", metrics.episode_metrics(samples))
    report |= prefixed("perf/", metrics.speed_metrics(samples, seconds, args.rollout_num_gpus))
    for each in args.prompt_sets:
        report |= prefixed(f"rollout/source/{each.name}/", _source_metrics(args, each.name, samples))
    if args.log_passrate and groups:
        report |= prefixed("passrate/", metrics.pass_rates(groups, args.n_samples_per_prompt))
    if args.log_multi_turn:
        report |= prefixed("multi_turn/", metrics.multi_turn_metrics(samples))
    return report


def eval_metrics(args: Namespace, rollout_id: int, output: RolloutFnEvalOutput) -> Metrics:
    log = configured_hook(args, "custom_eval_rollout_log_function_path")
    if log and log(rollout_id, args, output.data, output.metrics):
        return {}
    report = dict(output.metrics or {})
    for name, result in output.data.items():
        report |= prefixed(f"eval/{name}", _eval_set_metrics(args, name, result))
    return report


def _source_metrics(args: Namespace, name: str, samples: Sequence[Sample]) -> Metrics:
    report = {"share": metrics.share_of_episodes(samples, [each.source == name for each in samples])}
    if own := [each for each in samples if each.source == name]:
        report["response_len"] = statistics.fmean(each.effective_response_length for each in own)
        report["truncated_ratio"] = metrics.share_of_episodes(own, [e.status is Sample.Status.TRUNCATED for e in own])
        rewards = [each.metadata.get("raw_reward", metrics.reward_value(each, args.reward_key)) for each in own]
        if all(map(is_finite_number, rewards)):
            report["raw_reward"] = statistics.fmean(episode_values(own, rewards))
    return report


def _eval_set_metrics(args: Namespace, name: str, result: Mapping[str, Any]) -> Metrics:
    rewards = list(result.get("rewards", ())) if isinstance(result, Mapping) else []
    if not rewards or not all(map(is_finite_number, rewards)):
        raise JobError(f"--eval-function-path {args.eval_function_path}: set {name!r} needs 'rewards', finite numbers")
    sizes = {dataset.name: dataset.n_samples_per_eval_prompt for dataset in args.eval_datasets}
    group_size = sizes.get(name, args.n_samples_per_eval_prompt)
    samples = result.get("samples") or []
    groups: Sequence[Sequence[Any]] = list(batched(rewards, group_size))
    if len(samples) == len(rewards):  # else nothing tells which rewards are those of siblings
        groups = metrics.rewards_by_group(samples, rewards, group_size)
    report = {"": statistics.fmean(reward for group in groups for reward in group)}
    if len(truncated := result.get("truncated", ())):
        by_sample = len(truncated) == len(samples)
        share = metrics.share_of_episodes(samples, truncated) if by_sample else statistics.fmean(truncated)
        report["-truncated_ratio"] = share
    if samples:
        report |= prefixed("/", _sample_metrics(args, samples, groups))
    if args.log_passrate:
        report |= prefixed("-", metrics.pass_rates(groups, group_size))
    return report


def _sample_metrics(args: Namespace, samples: Sequence[Sample], groups: Sequence[Sequence[Any]]) -> Metrics:
    report = metrics.sample_metrics(samples) | metrics.zero_std_counts(groups)
    if args.log_reward_category:
        report |= metrics.category_shares(samples, args.log_reward_category)
    return report


def _reward_groups(args: Namespace, samples: Sequence[Sample]) -> list[list[Any]]:
    """Empty if the rewards are in a form that only the user's hooks can read."""
    rewards = [metrics.reward_value(each, args.reward_key) for each in samples]
    are_numbers = all(map(is_finite_number, rewards))
    return metrics.rewards_by_group(samples, rewards, args.n_samples_per_prompt) if are_numbers else []
