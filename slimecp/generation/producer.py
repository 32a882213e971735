"""Supplies the training loop with rollouts, as far ahead of training as the job allows."""

from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Self

from slimecp.engine.server import PauseMode
from slimecp.generation.rollouts import Rollouts
from slimecp.generation.sources import RolloutResult
from slimecp.system import event_loop
from slimecp.system.threads import in_background

_STOP_SECONDS = 5.0  # a rollout function that never awaits cannot be cancelled, and is left behind


class Producer:
    """Generation runs ahead not at all, by one rollout, or in a stream of groups, and ends with the `with` block."""

    def __init__(self, rollouts: Rollouts, asynchronous: bool) -> None:
        self._rollouts = rollouts
        self._config = config = rollouts.config
        on_policy = config.rollout.fully_async and config.rollout.max_weight_staleness == 0
        self._works_ahead = asynchronous and not on_policy
        self._sync_interval = config.cluster.update_weights_interval if asynchronous else 1
        self._upcoming: Future[RolloutResult] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._rollouts.stopping():
            for _attempt in range(int(10 * _STOP_SECONDS)):
                if not self._upcoming or wait([self._upcoming], timeout=0.1).done:
                    break
                event_loop.cancel_all()  # repeated, since the function may be between two waits
        self._upcoming = None

    def take(self, rollout_id: int) -> RolloutResult:
        """Keeps no reference to the rollout, which may hold gigabytes."""
        rollout = self._upcoming.result() if self._upcoming else self._rollouts.generate(rollout_id)
        self._upcoming = None
        stream = self._rollouts.stream
        if rollout_id + 1 >= self._config.rollout.num_rollout:
            if stream:
                stream.stop()
        elif self._works_ahead and not stream:
            self._upcoming = in_background(partial(self._rollouts.generate, rollout_id + 1))
        return rollout

    def is_sync_due(self, rollout_id: int) -> bool:
        return (rollout_id + 1) % self._sync_interval == 0 or rollout_id + 1 == self._config.rollout.num_rollout

    @contextmanager
    def syncing(self, rollout_id: int) -> Iterator[PauseMode]:
        """For the sync after that rollout. Gives what must become of running requests."""
        if self._upcoming:
            self._upcoming.result()  # a rollout that is generated as a whole has one weight version
        stream = self._rollouts.stream
        yield self._config.rollout.pause_generation_mode if stream and stream.is_running else "abort"
        if stream:
            stream.weights_updated(rollout_id + 1)
