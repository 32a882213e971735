"""Statistics and TensorBoard, for a plugin's own log function."""

import statistics
import types
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from typing import Any

from slimecp.generation.metrics import Metrics, pass_rates, prefixed
from slimecp.generation.state import SingletonMeta
from slimecp.tracking.dashboards import TensorBoard


def compute_pass_rate(flat_rewards: Sequence[float], group_size: int, num_groups: int | None = None) -> Metrics:
    groups = list(batched(flat_rewards, group_size))
    if len(flat_rewards) != group_size * (len(groups) if num_groups is None else num_groups):
        raise ValueError(f"{len(flat_rewards)} rewards are not {num_groups or 'whole'} groups of {group_size}")
    return pass_rates(groups, group_size)


def compute_statistics(values: Iterable[float]) -> Metrics:
    numbers = list(map(float, values))
    reducers: dict[str, Any] = {"mean": statistics.fmean, "median": statistics.median, "max": max, "min": min}
    return {name: reduce(numbers) for name, reduce in reducers.items()}


def dict_add_prefix(d: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return prefixed(prefix, d)


def group_by(iterable: Iterable[Any], key: Callable[[Any], Any] | None = None) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in iterable:
        groups[key(item) if key else item].append(item)
    return dict(groups)


class TensorboardAdapter(metaclass=SingletonMeta):
    def __init__(self, args: Namespace) -> None:
        config: Any = types.SimpleNamespace(tracking=args)
        self._board = TensorBoard(config)

    def log(self, data: Mapping[str, Any], step: int) -> None:
        self._board.write({name: float(value) for name, value in data.items()} | {"": step}, axis="")

    def finish(self) -> None:
        self._board.close(failed=False)
        type(self).clear_instance()
