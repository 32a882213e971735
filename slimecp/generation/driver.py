"""Runs rollouts and evaluations one at a time, with the engines watched."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from slimecp.config.sections.logs import DebugConfig
from slimecp.errors import JobError
from slimecp.generation import dumps, event_loop
from slimecp.generation.metrics import Metrics
from slimecp.generation.watchdog import Engines, watching
from slimecp.sample import Sample


@dataclass(frozen=True)
class RolloutResult:
    samples: list[Sample]
    metrics: Metrics


@dataclass(frozen=True)
class RolloutCalls:
    """Each takes the rollout's id first."""

    generate: Callable[[int], RolloutResult]  # with the rollout function's own metrics
    evaluate: Callable[[int], RolloutResult]
    report: Callable[[int, list[Sample], Mapping[str, Any] | None, float], Metrics]  # given those, and the seconds


class RolloutDriver:
    def __init__(self, calls: RolloutCalls, debug: DebugConfig) -> None:
        self.engines: Engines | None = None
        self._calls, self._debug = calls, debug
        self._turn = threading.Lock()  # an abort at the end of a rollout would hit a concurrent evaluation
        self._closed = False

    def generate(self, rollout_id: int) -> RolloutResult:
        with self._watched_turn():
            started = time.perf_counter()
            result = self._calls.generate(rollout_id)
            seconds = time.perf_counter() - started
        self._dump(rollout_id, result.samples, evaluation=False)
        return RolloutResult(result.samples, self._calls.report(rollout_id, result.samples, result.metrics, seconds))

    def evaluate(self, rollout_id: int) -> RolloutResult:
        with self._watched_turn():
            result = self._calls.evaluate(rollout_id)
        self._dump(rollout_id, result.samples, evaluation=True)
        return result

    def close(self) -> None:
        """Cancels a running rollout or evaluation, whose caller gets a JobError."""
        self._closed = True
        event_loop.shut_down()

    @contextmanager
    def _watched_turn(self) -> Iterator[None]:
        with self._turn:
            if self._closed:
                raise JobError("the rollout was cancelled")
            with watching(self.engines, lambda: self._closed):
                yield

    def _dump(self, rollout_id: int, samples: list[Sample], evaluation: bool) -> None:
        if template := self._debug.save_debug_rollout_data:
            dumps.save_samples(dumps.dump_path(template, rollout_id, evaluation), rollout_id, samples)
