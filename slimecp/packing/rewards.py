"""Rewards, made relative to the other episodes of the same prompt."""

from collections.abc import Sequence

from slimecp.config import Config
from slimecp.episodes import episode_positions, group_positions, mean_and_deviation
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
    normalized = [0.0] * len(samples)
    for members in group_positions(samples, config.rollout.n_samples_per_prompt):
        rewards = [raw_rewards[position] for position in members]
        # The mean of equal numbers can be off by a rounding error, which the division would blow up.
        if min(rewards) < max(rewards):
            episodes = episode_positions([samples[position] for position in members])
            mean, deviation = mean_and_deviation([[rewards[member] for member in each] for each in episodes])
            for position, reward in zip(members, rewards, strict=True):
                normalized[position] = (reward - mean) / (deviation + 1e-6 if scaled else 1.0)
    return normalized
