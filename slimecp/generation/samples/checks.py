"""What a sample must satisfy before it is trained on. A plugin's mistake is named here, not in the trainer."""

import numbers
from argparse import Namespace
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from slimecp.packing import fields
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
    "sampled_turns": (numbers.Integral, "a whole number"),
    "sampled_token_count": (numbers.Integral, "a whole number"),
    "weight_versions": (list, "a list"),
    "spec_info": (SpecInfo, "a SpecInfo"),
    "prefix_cache_info": (PrefixCacheInfo, "a PrefixCacheInfo"),
}


class SampleRules:
    """Tokens, masks, log-probs and rewards are checked by reading them as packing will."""

    def __init__(self, args: Namespace, any_reward: bool = False) -> None:
        reshaped = args.custom_convert_samples_to_train_data_path
        is_final = not (reshaped or args.rollout_sample_filter_path)  # no later hook may fill in or remove a sample
        self._args = args
        self._any_reward = any_reward or has_own_reward_format(args)
        self._vocab_size = None if reshaped else args.vocab_size
        self._needs_log_probs = is_final and (args.use_tis or args.use_rollout_logprobs)
        self._routing = RoutingShape.of_args(args) if is_final and args.use_rollout_routing_replay else None

    def check(self, sample: Sample, culprit: str, evaluation: bool) -> None:
        """An aborted sample without a reward is neither scored nor trained on, so it may be unfinished."""
        check_fields(sample, culprit)
        if sample.status is SampleStatus.ABORTED and sample.reward is None:
            return
        with _charged_to(culprit, sample):
            self._check_response(sample, evaluation)
            if sample.reward is not None and not self._args.group_rm:  # which replaces it
                self._check_reward(sample, evaluation)

    def check_scored(self, sample: Sample, culprit: str, evaluation: bool) -> None:
        """A reward function gets the sample itself, and may have changed any part of it."""
        check_fields(sample, culprit)
        with _charged_to(culprit, sample):
            self._check_response(sample, evaluation)
            self._check_reward(sample, evaluation)

    def check_engine_records(self, sample: Sample, culprit: str) -> None:
        """The log-probs and the routed experts, which only the generator can supply."""
        if sample.status is SampleStatus.ABORTED:
            return
        with _charged_to(culprit, sample):
            if self._routing:
                checked_rows(sample, self._routing)
            if self._needs_log_probs and sample.rollout_log_probs is None:
                fields.log_probs(sample, "rollout_log_probs", fields.CORRECTIONS_NEED)

    def _check_response(self, sample: Sample, evaluation: bool) -> None:
        if not evaluation:
            fields.token_ids(sample, self._vocab_size)
            fields.loss_mask(sample)
            fields.log_probs(sample, "rollout_log_probs")
            fields.log_probs(sample, "teacher_log_probs")
            scored_at = self._args.rollout_temperature
            if (sampled_at := sample.metadata.get("sampling_temperature")) not in (None, scored_at):
                raise ValueError(
                    f"it was sampled at the temperature {sampled_at}, but the trainer scores at "
                    f"--rollout-temperature {scored_at}"
                )

    def _check_reward(self, sample: Sample, evaluation: bool) -> None:
        if evaluation:
            flag, key = "--eval-reward-key", self._args.eval_reward_key
        elif self._any_reward:
            return
        else:
            flag, key = "--reward-key", self._args.reward_key
        if key and not isinstance(sample.reward, Mapping | None):  # filters and evaluation index it
            raise ValueError(f"{flag} is {key!r}, but the reward is {sample.reward!r:.60}, not a dict")
        fields.reward_number(sample.reward, flag, key)


def has_own_reward_format(args: Namespace) -> bool:
    """Whether a later hook turns rewards into numbers, so that until then they may be anything."""
    return bool(args.custom_reward_post_process_path or args.custom_convert_samples_to_train_data_path)


def check_fields(sample: Sample, culprit: str) -> None:
    """What metrics and logs read of every sample."""
    if sample.metadata is None:
        sample.metadata = {}
    with _charged_to(culprit, sample):
        for name, (kind, description) in _FIELD_TYPES.items():
            if not isinstance(value := getattr(sample, name), kind):
                raise ValueError(f"{name} is {value!r:.60}, not {description}")
        fields.finite("non_generation_time", sample.non_generation_time)
        fields.finite("metadata['raw_reward']", sample.metadata.get("raw_reward", 0))
        if sample.loss_mask is not None:
            fields.zeros_and_ones(sample.loss_mask)


@contextmanager
def _charged_to(culprit: str, sample: Sample) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SampleError(culprit, sample, str(error)) from None
