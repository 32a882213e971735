"""What a sample must satisfy before it is trained on. A plugin's mistake is named here, not in the trainer."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from slimecp.errors import JobError
from slimecp.sample import Sample, SampleStatus


class SampleError(JobError):
    """One sample could not be generated or scored. Its group may be dropped, or the job stopped."""

    def __init__(self, culprit: str, sample: Sample, problem: str) -> None:
        super().__init__(f"{culprit} failed on sample {sample.index} (prompt {sample.prompt!r:.80}): {problem}")


@dataclass(frozen=True)
class SampleRules:
    reward_key: str | None = None
    eval_reward_key: str | None = None
    any_reward: bool = False  # a later hook turns training rewards into numbers
    scored_by_group: bool = False  # so a reward that is set earlier will be replaced

    def check(self, sample: Sample, culprit: str, evaluation: bool) -> None:
        if sample.status is SampleStatus.ABORTED:
            return
        if not evaluation:
            check_response(sample, culprit)
        if sample.reward is not None and not self.scored_by_group:
            self.check_scored(sample, culprit, evaluation)

    def check_scored(self, sample: Sample, culprit: str, evaluation: bool) -> None:
        if evaluation:
            check_reward(sample, "--eval-reward-key", self.eval_reward_key, culprit)
        elif not self.any_reward:
            check_reward(sample, "--reward-key", self.reward_key, culprit)


def check_response(sample: Sample, culprit: str) -> None:
    length = sample.response_length
    if not isinstance(length, numbers.Integral) or not 0 <= length < len(sample.tokens):
        problem = f"tokens has {len(sample.tokens)} entries, but must hold a prompt and then response_length={length!r}"
        raise SampleError(culprit, sample, problem)
    for name, values in (("loss_mask", sample.loss_mask), ("rollout_log_probs", sample.rollout_log_probs)):
        if values is not None and len(values) != length:
            raise SampleError(culprit, sample, f"{name} has {len(values)} entries, but response_length is {length}")
    if sample.rollout_log_probs is not None and not _all_finite(sample.rollout_log_probs):
        raise SampleError(culprit, sample, "rollout_log_probs holds a value that is not a finite number")


def check_reward(sample: Sample, key_flag: str, key: str | None, culprit: str) -> None:
    reward = sample.reward
    if isinstance(reward, Mapping):
        if key not in reward:
            raise SampleError(culprit, sample, f"the reward has the keys {list(reward)}, but {key_flag} is {key!r}")
        reward = reward[key]
    elif key and reward is not None:
        raise SampleError(culprit, sample, f"{key_flag} is {key!r}, but the reward is {reward!r:.60}, not a dict")
    if not is_finite_number(reward):
        raise SampleError(culprit, sample, f"the reward is {reward!r:.60}, not a finite number")


def is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _all_finite(values: Any) -> bool:
    try:
        return math.isfinite(sum(values))
    except TypeError:
        return False
