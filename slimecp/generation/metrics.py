"""Statistics of finished samples, under slime's names. The caller adds the prefix."""

import math
import statistics
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from slimecp.episodes import by_episode, episode_positions, episode_values, group_positions
from slimecp.packing.fields import is_finite_number
from slimecp.sample import Sample, SampleStatus, flatten

type Metrics = dict[str, float]

_REPETITION_WINDOW = 10_000
_REPETITION_COMPRESSION = 10
_MOST_REWARD_COMPONENTS = 256  # keys that differ from sample to sample would flood the metrics


def prefixed(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    return {prefix + name: value for name, value in metrics.items()}


def sample_metrics(samples: Sequence[Sample]) -> Metrics:
    lengths = [sample.effective_response_length for sample in samples]
    cached = sum(sample.prefix_cache_info.cached_tokens for sample in samples)
    prompt_tokens = sum(sample.prefix_cache_info.total_prompt_tokens for sample in samples)
    metrics = _spread_and_median("response_len/", lengths) | {
        "truncated_ratio": share_of_episodes(samples, [each.status is SampleStatus.TRUNCATED for each in samples]),
        "repetition_frac": statistics.fmean(has_repetition(sample.response) for sample in samples),
        "prefix_cache_hit_rate": cached / prompt_tokens if prompt_tokens else 0.0,
        "avg_cached_tokens_per_sample": cached / len(samples),
    }
    metrics |= prefixed("reward/", _reward_components(samples))
    # One sibling holds an agent's counts, and a sample that ended at its first token has none.
    if drafted := [sample.spec_info for sample in samples if sample.spec_info.spec_verify_ct]:
        metrics["spec_accept_rate"] = statistics.fmean(each.spec_accept_rate for each in drafted)
        metrics["spec_accept_length"] = statistics.fmean(each.spec_accept_length for each in drafted)
    return metrics


def episode_metrics(samples: Sequence[Sample]) -> Metrics:
    """Turns and sampled tokens are known of episodes whose requests went through `post` or an adapter."""
    episodes = by_episode(samples)
    metrics = {"samples_per_episode": len(samples) / len(episodes)}
    if counted := [episode for episode in episodes if any(sample.sampled_token_count for sample in episode)]:
        members = list(flatten(counted))
        trained = sum(sample.effective_response_length for sample in members if not sample.remove_sample)
        metrics["turns_per_episode"] = sum(sample.sampled_turns for sample in members) / len(counted)
        metrics["trained_token_share"] = trained / sum(sample.sampled_token_count for sample in members)
    return metrics


def share_of_episodes(samples: Sequence[Sample], holds: Sequence[Any]) -> float:
    """Of those with a sample for which it holds."""
    return statistics.fmean(any(holds[position] for position in members) for members in episode_positions(samples))


def rewards_by_group(samples: Sequence[Sample], rewards: Sequence[Any], group_size: int) -> list[list[Any]]:
    """One for each episode."""
    return [
        episode_values([samples[position] for position in members], [rewards[position] for position in members])
        for members in group_positions(samples, group_size)
    ]


def zero_std_counts(groups: Iterable[Sequence[Any]]) -> Metrics:
    """How many groups gave no learning signal, by their common reward."""
    return dict(
        Counter(
            f"zero_std/count_{reward_name(group[0])}" for group in groups if len(group) > 1 and min(group) == max(group)
        )
    )


def reward_name(reward: Any) -> str:
    """`0` for an integer and `0.0` for a float, as slime's dashboards expect."""
    return str(int(reward) if isinstance(reward, int) else round(float(reward), 1))


def pass_rates(groups: Sequence[Sequence[Any]], group_size: int) -> Metrics:
    """The unbiased pass@k for k = 1, 2, 4... up to the group size. A reward of exactly 1 is a pass."""
    if group_size < 2:
        return {}
    powers = [2**exponent for exponent in range(group_size.bit_length())]
    return {f"pass@{k}": statistics.fmean(_pass_at(k, group) for group in groups) for k in powers}


def category_shares(samples: Sequence[Sample], key: str) -> Metrics:
    episodes, shares = by_episode(samples), defaultdict[str, float](float)
    for episode in episodes:
        for sample in episode:
            category = sample.reward.get(key) if isinstance(sample.reward, Mapping) else None
            shares[f"error_cat/{category}"] += 1 / len(episode)
    return {name: share / len(episodes) for name, share in shares.items()}


def multi_turn_metrics(samples: Sequence[Sample]) -> Metrics:
    metrics = _spread("raw_response_length/response_length_", [each.response_length for each in samples])
    metrics |= _spread("wo_obs_response_length/response_length_", [each.effective_response_length for each in samples])
    if counted := [sample for sample in samples if "round_number" in sample.metadata]:
        rounds = [max(sample.metadata["round_number"] for sample in episode) for episode in by_episode(counted)]
        metrics |= _spread("multi_turn_metric/round_number_", rounds)
    return metrics


def speed_metrics(samples: Sequence[Sample], seconds: float, gpus: int | None) -> Metrics:
    metrics = {"rollout_time": seconds}
    for kind, lengths in (
        ("", [sample.response_length for sample in samples]),
        ("effective_", [sample.effective_response_length for sample in samples]),
    ):
        if gpus:
            metrics[f"{kind}tokens_per_gpu_per_sec"] = sum(lengths) / seconds / gpus
        metrics[f"longest_{kind}sample_tokens_per_sec"] = max(lengths) / seconds
    if any(outside := [float(sample.non_generation_time) for sample in samples]):
        metrics |= _spread_and_median("non_generation_time/", outside)
    return metrics


def reward_value(sample: Sample, key: str | None) -> Any:
    return sample.reward.get(key) if isinstance(sample.reward, Mapping) else sample.reward


def _reward_components(samples: Sequence[Sample]) -> Metrics:
    """The mean of each number in dict rewards, over the episodes that have it."""
    owners, values = defaultdict(list), defaultdict(list)
    for sample in samples:
        if isinstance(sample.reward, Mapping):
            for name, value in _numbers_in(sample.reward):
                owners[name].append(sample)
                values[name].append(value)
    names = list(values)[:_MOST_REWARD_COMPONENTS]
    return {name: statistics.fmean(episode_values(owners[name], values[name])) for name in names}


def _numbers_in(reward: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in reward.items():
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{prefix}{name}/")
        elif is_finite_number(value):
            yield f"{prefix}{name}", float(value)


def _spread_and_median(prefix: str, values: Sequence[float]) -> Metrics:
    return _spread(prefix, values) | {f"{prefix}median": statistics.median(values)}


def _spread(prefix: str, values: Sequence[float]) -> Metrics:
    return prefixed(prefix, {"mean": statistics.fmean(values), "max": max(values), "min": min(values)})


def _pass_at(k: int, rewards: Sequence[Any]) -> float:
    k = min(k, len(rewards))
    failures = sum(1 for reward in rewards if reward != 1)
    return 1 - math.comb(failures, k) / math.comb(len(rewards), k)


def has_repetition(text: str) -> bool:
    if len(text) <= _REPETITION_WINDOW:
        return False
    tail = text[-_REPETITION_WINDOW:].encode(errors="replace")
    return len(tail) > _REPETITION_COMPRESSION * len(zlib.compress(tail, 9))
