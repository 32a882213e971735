"""Rewards, made relative to the other samples of the same prompt."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from slimecp.config import Config
from slimecp.packing.fields import reward_number
from slimecp.sample import Sample

_SCALED = ("grpo", "gspo", "cispo")
_CENTRED = (*_SCALED, "reinforce_plus_plus_baseline")


def raw_reward(sample: Sample, config: Config) -> float:
    if sample.reward is None and config.algorithm.loss_type != "policy_loss":
        return 0.0
    return reward_number(sample.reward, "--reward-key", config.reward.reward_key)


def normalize_rewards(samples: Sequence[Sample], raw_rewards: Sequence[float], config: Config) -> list[float]:
    algorithm = config.algorithm
    if algorithm.advantage_estimator not in _CENTRED or not algorithm.rewards_normalization:
        return list(raw_rewards)
    scaled = algorithm.advantage_estimator in _SCALED and algorithm.grpo_std_normalization
    raw = np.array(raw_rewards, np.float64)
    normalized = np.zeros_like(raw)
    for members in _groups(samples, config.rollout.n_samples_per_prompt):
        group = raw[members]
        # The mean of equal numbers can be off by a rounding error, which the division would blow up.
        if group.min() < group.max():
            normalized[members] = (group - group.mean()) / (group.std(ddof=1) + 1e-6 if scaled else 1.0)
    return normalized.tolist()


def _groups(samples: Sequence[Sample], group_size: int) -> list[list[int]]:
    """Positions by prompt. Samples that a plugin built without `group_index` are grouped in runs, as slime does."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    units: dict[Hashable, int] = {}
    for position, sample in enumerate(samples):
        unit = units.setdefault(position if sample.rollout_id is None else ("siblings", sample.rollout_id), len(units))
        groups[("run", unit // group_size) if sample.group_index is None else sample.group_index].append(position)
    return list(groups.values())
