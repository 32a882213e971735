"""Keeps every group within --max-weight-staleness without discarding any.

A group's first token is at least as new as the weights at its start, which gives it a deadline: the last rollout
that may train on it. Two rules make every deadline: a group starts only if the batches up to its deadline have a place
for it, and a batch is taken only if the groups left behind still fit in the batches up to theirs.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    batch_groups: int
    max_staleness: int | None = None  # in weight versions
    sync_interval: int = 1  # rollouts per version
    last_rollout: float = math.inf  # by which every group that starts must be trained on

    def version(self, rollouts_trained: int) -> int:
        return rollouts_trained // self.sync_interval

    def deadline(self, version: int) -> float:
        """The last rollout that may train on a token of that version."""
        if self.max_staleness is None:
            return self.last_rollout
        return min(self.last_rollout, (version + self.max_staleness + 1) * self.sync_interval - 1)

    def places(self, next_rollout: int, deadline: float) -> float:
        """How many groups the batches from the next one up to the deadline hold."""
        return (deadline - next_rollout + 1) * self.batch_groups

    def can_wait(self, next_rollout: int, versions: Iterable[int]) -> bool:
        """Whether groups that started at these versions, oldest first, all have a place from that rollout on."""
        return all(
            count <= self.places(next_rollout, self.deadline(version)) for count, version in enumerate(versions, 1)
        )
