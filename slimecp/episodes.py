"""An episode is one attempt at a prompt. It counts once, however many samples (its siblings) it became."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean
from typing import Any, Protocol

from slimecp.sample import Sample


class Sibling(Protocol):
    """A sample or a training sequence."""

    @property
    def rollout_id(self) -> int | None: ...


def episode_positions(items: Sequence[Sibling]) -> list[list[int]]:
    """In order of first appearance. Siblings share a `rollout_id`, and an item without one is alone."""
    return _positions(("siblings", key) if (key := _id(item.rollout_id)) is not None else None for item in items)


def by_episode[Item: Sibling](items: Sequence[Item]) -> list[list[Item]]:
    return [[items[position] for position in members] for members in episode_positions(items)]


def group_positions(samples: Sequence[Sample], group_size: int) -> list[list[int]]:
    """The samples that share a baseline: as they were returned, else by `group_index`, else in runs as in slime."""
    runs = {
        position: number // group_size
        for number, members in enumerate(episode_positions(samples))
        for position in members
    }

    def key(position: int, sample: Sample) -> Hashable:
        if sample.returned_group is not None:
            return "returned", sample.returned_group
        return ("run", runs[position]) if _id(sample.group_index) is None else sample.group_index

    return _positions(key(position, sample) for position, sample in enumerate(samples))


def episode_values(items: Sequence[Sibling], values: Sequence[Any]) -> list[Any]:
    """From a value for each item, one for each episode."""
    return [common_value([values[position] for position in members]) for members in episode_positions(items)]


def common_value(values: Sequence[Any]) -> Any:
    """Of an episode's siblings: their mean. One that they all have is kept exactly, with its type."""
    return values[0] if min(values) == max(values) else fmean(values)


def mean_and_deviation(episodes: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Of a group's rewards, by episode. Siblings that differ each weigh their share of one episode."""
    mean = fmean(map(common_value, episodes))
    squares = sum(fmean((reward - mean) ** 2 for reward in rewards) for rewards in episodes)
    return mean, math.sqrt(squares / max(1, len(episodes) - 1))


def _id(value: Any) -> Hashable:
    """A plugin may have put anything there. The checks name it later."""
    return value if isinstance(value, Hashable) else None


def _positions(keys: Iterable[Hashable]) -> list[list[int]]:
    found: dict[Hashable, list[int]] = defaultdict(list)
    for position, key in enumerate(keys):
        found[("alone", position) if key is None else key].append(position)
    return list(found.values())
