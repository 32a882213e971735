"""The built-in dynamic sampling filters."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from slimecp.episodes import mean_and_deviation
from slimecp.generation.groups.judge import DynamicFilterOutput
from slimecp.generation.metrics import reward_name
from slimecp.hooks.args import complete_args
from slimecp.sample import Group, flatten

_SMALLEST_STD = 1e-6


def check_reward_nonzero_std(args: Namespace, samples: Group, **kwargs: Any) -> DynamicFilterOutput:
    """Drops a group whose rewards are all equal, since its advantages would all be zero."""
    args = complete_args(args)
    rewards = [[sample.get_reward_value(args) for sample in flatten([episode])] for episode in samples]
    if mean_and_deviation([list(map(float, each)) for each in rewards])[1] > _SMALLEST_STD:
        return DynamicFilterOutput(keep=True)
    return DynamicFilterOutput(keep=False, reason=f"zero_std_{reward_name(rewards[0][0])}")


def check_reward_nonzero_std_with_fallback(args: Namespace, samples: Group, **kwargs: Any) -> DynamicFilterOutput:
    """The same, but such a group is kept rather than starting another round of sampling."""
    return replace(check_reward_nonzero_std(args, samples), keep_when_insufficient=True)
