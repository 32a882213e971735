"""Runs rollouts and evaluations one at a time, with the engines watched."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from slimecp.config.sections.logs import DebugConfig
from slimecp.errors import JobError
from slimecp.generation import dumps
from slimecp.generation.groups.stream import GroupStream
from slimecp.generation.metrics import Metrics
from slimecp.generation.watchdog import Engines, Watchdog
from slimecp.sample import Sample
from slimecp.system import event_loop


@dataclass(frozen=True)
class RolloutResult:
    samples: list[Sample]
    metrics: Metrics


@dataclass(frozen=True)
class RolloutCalls:
    """The first three take the rollout's id first."""

    generate: Callable[[int], RolloutResult]  # with the rollout function's own metrics
    evaluate: Callable[[int], RolloutResult]
    report: Callable[[int, list[Sample], Mapping[str, Any] | None, float], Metrics]  # given those, and the seconds
    stream: Callable[[], GroupStream | None] = lambda: None  # the one that the rollout function takes from


class RolloutDriver:
    def __init__(self, calls: RolloutCalls, debug: DebugConfig) -> None:
        self.engines: Engines | None = None
        self._calls, self._debug = calls, debug
        self._turn = threading.Lock()  # an abort at the end of a rollout would hit a concurrent evaluation
        self._closed = self._stopping = False
        self._watchdog: Watchdog | None = None  # outlasts a turn while a stream runs
        self._last_batch_at = 0.0

    @property
    def stream(self) -> GroupStream | None:
        stream = self._calls.stream()
        return stream if stream and stream.has_started else None

    def generate(self, rollout_id: int) -> RolloutResult:
        with self._watched_turn():
            # A stream has been working on this batch since it gave the last.
            started = self._last_batch_at if self.stream else time.perf_counter()
            result = self._calls.generate(rollout_id)
            self._last_batch_at = time.perf_counter()
        seconds = self._last_batch_at - started
        self._dump(rollout_id, result.samples, evaluation=False)
        return RolloutResult(result.samples, self._calls.report(rollout_id, result.samples, result.metrics, seconds))

    def evaluate(self, rollout_id: int) -> RolloutResult:
        with self._watched_turn(), self.holding():
            result = self._calls.evaluate(rollout_id)
        self._dump(rollout_id, result.samples, evaluation=True)
        return result

    def holding(self) -> AbstractContextManager[None]:
        """Meanwhile a stream starts no group."""
        return self.stream.holding() if self.stream else nullcontext()

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Ends the stream. A rollout that is cancelled within the block leaves the engines alone: they may be dead."""
        self._stopping = True
        self._stop_stream()
        try:
            yield
        finally:
            self._stopping = False

    def close(self) -> None:
        """Cancels a running rollout or evaluation, whose caller gets a JobError."""
        self._closed = True
        self._stop_stream()
        event_loop.shut_down()

    def _stop_stream(self) -> None:
        if stream := self.stream:
            stream.stop()
        if watchdog := self._watchdog:
            watchdog.stop()
        self._watchdog = None

    @contextmanager
    def _watched_turn(self) -> Iterator[None]:
        with self._turn:
            if self._closed:
                raise JobError("the rollout was cancelled")
            if self.engines is None:
                yield
                return
            watchdog, self._watchdog = self._watchdog or Watchdog(self.engines), None
            try:
                with watchdog.guarding(lambda: self._closed or self._stopping):
                    yield
            except BaseException:
                watchdog.stop()
                raise
            if self.stream and self.stream.is_running:
                self._watchdog = watchdog
            else:
                watchdog.finish()

    def _dump(self, rollout_id: int, samples: list[Sample], evaluation: bool) -> None:
        if template := self._debug.save_debug_rollout_data:
            dumps.save_samples(dumps.dump_path(template, rollout_id, evaluation), rollout_id, samples)
