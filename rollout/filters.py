"""A dynamic sampling filter with reasons of its own, which appear as rollout/dynamic_filter/drop_<reason>.

--dynamic-sampling-filter-path rollout.filters.informative --custom-config-path rollout/tool_use.yaml
"""

from argparse import Namespace
from statistics import fmean
from typing import Any

from slime.rollout.filter_hub.base_types import DynamicFilterOutput
from slime.utils.types import Sample


def informative(args: Namespace, group: list[Sample | list[Sample]], **kwargs: Any) -> DynamicFilterOutput:
    """Drops groups that teach little. They still fill the batch when the only other way is a new round of sampling."""
    episodes = [each if isinstance(each, list) else [each] for each in group]  # siblings count once
    rewards = [fmean(sample.get_reward_value(args) for sample in episode) for episode in episodes]
    truncated_share = fmean(any(sample.status is Sample.Status.TRUNCATED for sample in episode) for episode in episodes)
    if truncated_share > args.max_truncated_share:
        return DynamicFilterOutput(keep=False, reason="truncated", keep_when_insufficient=True)
    if max(rewards) - min(rewards) < args.min_reward_spread:
        return DynamicFilterOutput(keep=False, reason="flat_reward", keep_when_insufficient=True)
    return DynamicFilterOutput(keep=True)
