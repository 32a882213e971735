"""A dynamic sampling filter with reasons of its own, which appear as rollout/dynamic_filter/drop_<reason>.

--dynamic-sampling-filter-path rollout.filters.informative --custom-config-path rollout/tool_use.yaml
"""

from argparse import Namespace
from typing import Any

from slime.rollout.filter_hub.base_types import DynamicFilterOutput
from slime.utils.types import Sample


def informative(args: Namespace, samples: list[Sample], **kwargs: Any) -> DynamicFilterOutput:
    """Drops groups that teach little. They still fill the batch when the only other way is a new round of sampling."""
    rewards = [sample.get_reward_value(args) for sample in samples]
    truncated_share = sum(sample.status is Sample.Status.TRUNCATED for sample in samples) / len(samples)
    if truncated_share > args.max_truncated_share:
        return DynamicFilterOutput(keep=False, reason="truncated", keep_when_insufficient=True)
    if max(rewards) - min(rewards) < args.min_reward_spread:
        return DynamicFilterOutput(keep=False, reason="flat_reward", keep_when_insufficient=True)
    return DynamicFilterOutput(keep=True)
