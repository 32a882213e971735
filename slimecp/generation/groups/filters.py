"""The built-in dynamic sampling filters, and the call of the one that the flags name."""

import statistics
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from slimecp.generation.groups.oversampling import DynamicFilterOutput
from slimecp.generation.metrics import Metrics, reward_name, reward_value
from slimecp.generation.samples.checks import is_finite_number
from slimecp.generation.samples.sampler import flatten
from slimecp.hooks.loading import configured_hook, describe_exception
from slimecp.sample import Group, SampleError

_SMALLEST_STD = 1e-6


def check_reward_nonzero_std(args: Namespace, samples: Group, **kwargs: Any) -> DynamicFilterOutput:
    """Drops a group whose rewards are all equal, since its advantages would all be zero."""
    rewards = [sample.get_reward_value(args) for sample in flatten(samples)]
    if len(rewards) > 1 and np.std(np.array(rewards, dtype=np.float64), ddof=1) > _SMALLEST_STD:
        return DynamicFilterOutput(keep=True)
    return DynamicFilterOutput(keep=False, reason=f"zero_std_{reward_name(rewards[0])}")


def check_reward_nonzero_std_with_fallback(args: Namespace, samples: Group, **kwargs: Any) -> DynamicFilterOutput:
    """The same, but such a group is kept rather than starting another round of sampling."""
    return replace(check_reward_nonzero_std(args, samples), keep_when_insufficient=True)


class Judge:
    """Asks --dynamic-sampling-filter-path about each group, and notes the rewards that it was shown."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._filter = configured_hook(args, "dynamic_sampling_filter_path")
        self._rewards: list[Any] = []

    def __call__(self, group: Group) -> DynamicFilterOutput:
        if self._filter is None:
            return DynamicFilterOutput(keep=True)
        key = self._args.reward_key
        rewards = (sample.metadata.get("raw_reward", reward_value(sample, key)) for sample in flatten(group))
        self._rewards += filter(is_finite_number, rewards)
        try:
            verdict = self._filter.function(self._args, group)
            return verdict if isinstance(verdict, DynamicFilterOutput) else DynamicFilterOutput(keep=bool(verdict))
        except (Exception, SystemExit) as error:
            raise SampleError(self._filter.name, next(flatten(group)), describe_exception(error)) from error

    def take_metrics(self) -> Metrics:
        """Of the groups since the last call."""
        rewards, self._rewards = self._rewards, []
        return {"rollout/raw_reward_unfiltered": statistics.fmean(map(float, rewards))} if rewards else {}
