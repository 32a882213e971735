"""What a sample must satisfy before it is trained on. A plugin's mistake is named here, not in the trainer."""

import math
import numbers
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from slimecp.routed_experts import RoutingShape, checked_rows
from slimecp.sample import PrefixCacheInfo, Sample, SampleError, SampleStatus, SpecInfo

_FIELD_TYPES: dict[str, tuple[Any, str]] = {
    "status": (SampleStatus, "a Sample.Status"),
    "response": (str, "text"),
    "response_length": (numbers.Integral, "a whole number"),
    "metadata": (Mapping, "a dict"),
    "index": (numbers.Integral | None, "a whole number"),
    "group_index": (Hashable, "a number"),
    "rollout_id": (Hashable, "a number"),
    "weight_versions": (list, "a list"),
    "spec_info": (SpecInfo, "a SpecInfo"),
    "prefix_cache_info": (PrefixCacheInfo, "a PrefixCacheInfo"),
}
_PER_RESPONSE_TOKEN = ("loss_mask", "rollout_log_probs", "teacher_log_probs")


@dataclass(frozen=True)
class SampleRules:
    reward_key: str | None = None
    eval_reward_key: str | None = None
    any_reward: bool = False  # a later hook turns training rewards into numbers
    scored_by_group: bool = False  # so a reward that is set earlier will be replaced
    vocab_size: int | None = None
    needs_log_probs: bool = False
    routing: RoutingShape | None = None  # when the engine's routing is replayed

    def check(self, sample: Sample, culprit: str, evaluation: bool) -> None:
        """An aborted sample without a reward is neither scored nor trained on, so it may be unfinished."""
        check_fields(sample, culprit)
        if sample.status is SampleStatus.ABORTED and sample.reward is None:
            return
        if not evaluation:
            check_response(sample, culprit, self.vocab_size)
        if sample.reward is not None and not self.scored_by_group:
            self._check_reward(sample, culprit, evaluation)

    def check_scored(self, sample: Sample, culprit: str, evaluation: bool) -> None:
        """A reward function gets the sample itself, and may have changed any part of it."""
        check_fields(sample, culprit)
        if not evaluation:
            check_response(sample, culprit, self.vocab_size)
        self._check_reward(sample, culprit, evaluation)

    def check_log_probs(self, sample: Sample, culprit: str) -> None:
        """And the routed experts, which likewise only the generator can supply."""
        if self.routing and sample.status is not SampleStatus.ABORTED:
            try:
                checked_rows(sample, self.routing)
            except ValueError as error:
                raise SampleError(culprit, sample, str(error)) from None
        if not self.needs_log_probs or sample.rollout_log_probs is not None:
            return
        if sample.status is not SampleStatus.ABORTED and not sample.remove_sample and sample.effective_response_length:
            problem = "rollout_log_probs is missing, which --use-tis and --use-rollout-logprobs need"
            raise SampleError(culprit, sample, problem)

    def _check_reward(self, sample: Sample, culprit: str, evaluation: bool) -> None:
        if evaluation:
            check_reward(sample, "--eval-reward-key", self.eval_reward_key, culprit)
        elif not self.any_reward:
            check_reward(sample, "--reward-key", self.reward_key, culprit)


def check_fields(sample: Sample, culprit: str) -> None:
    """What metrics and logs read of every sample."""
    if sample.metadata is None:
        sample.metadata = {}
    for name, (kind, description) in _FIELD_TYPES.items():
        if not isinstance(value := getattr(sample, name), kind):
            raise SampleError(culprit, sample, f"{name} is {value!r:.60}, not {description}")
    finite = {
        "non_generation_time": sample.non_generation_time,
        "metadata['raw_reward']": sample.metadata.get("raw_reward", 0),
    }
    for name, value in finite.items():
        if not is_finite_number(value):
            raise SampleError(culprit, sample, f"{name} is {value!r:.60}, not a finite number")
    if sample.loss_mask is not None and not _only_zeros_and_ones(sample.loss_mask):
        raise SampleError(culprit, sample, "loss_mask must be a flat list that holds only 0 and 1")


def check_response(sample: Sample, culprit: str, vocab_size: int | None = None) -> None:
    for problem in _response_problems(sample, vocab_size):
        raise SampleError(culprit, sample, problem)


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


def _response_problems(sample: Sample, vocab_size: int | None) -> Iterator[str]:
    """Only the first is read, so each check may rely on those before it."""
    tokens, length = array("I"), sample.response_length
    try:
        tokens.fromlist(_listed(sample.tokens))
    except (TypeError, OverflowError):
        yield f"tokens must be a flat list of token ids, not {sample.tokens!r:.60}"
    if not isinstance(length, numbers.Integral) or not 0 <= length < len(tokens):
        yield f"tokens has {len(tokens)} entries, but must hold a prompt and then response_length={length!r}"
    if vocab_size and (largest := np.frombuffer(tokens, np.uint32).max()) >= vocab_size:
        yield f"token {largest} is outside the model's vocabulary of {vocab_size}"
    for name in _PER_RESPONSE_TOKEN:
        if (values := getattr(sample, name)) is None:
            continue
        if not isinstance(values, Sized):
            yield f"{name} is {values!r:.60}, not a list"
        if len(values) != length:
            yield f"{name} has {len(values)} entries, but response_length is {length}"
        if name != "loss_mask" and not _all_finite(values):
            yield f"{name} holds a value that is not a finite number"


def _only_zeros_and_ones(values: Any) -> bool:
    try:
        return isinstance(values, Sized) and set(_listed(values)) <= {0, 1}
    except TypeError:
        return False


def _all_finite(values: Any) -> bool:
    try:
        return abs(sum(_listed(values))) <= float(np.finfo(np.float32).max)  # false for NaN
    except TypeError:
        return False


def _listed(values: Any) -> list[Any]:
    if isinstance(values, list):
        return values
    return values.tolist() if hasattr(values, "tolist") else list(values)
