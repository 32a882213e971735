"""Follows generation from a thread of its own, for the progress line and the engines' metrics."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from slimecp.engine.load import Load
from slimecp.generation.metrics import Metrics, prefixed

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 30.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0  # between readings, doubling from the one to the other


@dataclass
class _Tokens:
    """Both counts fall short: the engines skip the step after a prefill, and a reply comes only at its end."""

    decoded: float = 0.0
    replied: int = 0

    @property
    def total(self) -> float:
        return max(self.decoded, self.replied)


@dataclass
class _Turn:
    """The wait for one batch, or one evaluation."""

    verb: str
    length_limit: int | None = None
    started: float = field(default_factory=time.monotonic)
    is_over: bool = False
    groups: dict[str, tuple[int, int]] = field(default_factory=dict)  # done and wanted, by evaluation set
    remark: str = ""
    reached: dict[float, float] = field(default_factory=dict)  # the seconds after which each share was first done
    tokens: _Tokens = field(default_factory=_Tokens)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def counts(self) -> tuple[int, int]:
        return sum(done for done, _ in self.groups.values()), sum(wanted for _, wanted in self.groups.values())


@dataclass
class _Totals:
    """Since the metrics were last taken."""

    seconds: float = 0.0
    integrals: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    fullest: float = 0.0
    retractions: int = 0
    tokens: _Tokens = field(default_factory=_Tokens)


class Activity:
    """Thread-safe."""

    def __init__(self) -> None:
        self.read_loads: Callable[[], Mapping[str, Load]] = dict  # by engine
        self._lock = threading.Lock()  # never held while an engine is asked, since the event loop takes it
        self._reading = threading.Lock()
        self._turn, self._totals = _Turn("", is_over=True), _Totals()
        self._loads: Mapping[str, Load] = {}
        self._read_at = 0.0
        self._last_reached: dict[str, dict[float, float]] = {}  # by verb
        self._stopped = threading.Event()

    @contextmanager
    def watching(self, verb: str, length_limit: int | None, goes_on: Callable[[], bool]) -> Iterator[None]:
        """While generation `goes_on` between the blocks, so do the readings, though not the line."""
        self.stop()
        self._read()
        with self._lock:
            self._totals = self._totals if goes_on() else _Totals()
            self._turn = turn = _Turn(verb, length_limit)
            self._stopped = stopped = threading.Event()
        threading.Thread(target=self._follow, args=(turn, stopped), name="engine-activity", daemon=True).start()
        try:
            yield
            self._last_reached[verb] = turn.reached | {1.0: turn.seconds}
            self._read()
        finally:
            turn.is_over = True
            if not goes_on():
                stopped.set()

    def stop(self) -> None:
        self._stopped.set()

    def note_groups(self, done: int, wanted: int, remark: str = "", eval_set: str = "") -> None:
        with self._lock:
            turn = self._turn
            turn.groups[eval_set], turn.remark = (min(done, wanted), wanted), remark
            done, wanted = turn.counts
            turn.reached.setdefault(done / max(wanted, 1), turn.seconds)

    def note_reply(self, reply: Any) -> None:
        replies = reply if isinstance(reply, list) else [reply]
        infos = [each.get("meta_info") or {} for each in replies if isinstance(each, Mapping)]
        with self._lock:
            self._totals.retractions += sum(info.get("num_retractions") or 0 for info in infos)
            for tokens in (self._turn.tokens, self._totals.tokens):
                tokens.replied += sum(info.get("completion_tokens") or 0 for info in infos)

    def take_metrics(self) -> Metrics:
        """Since they were last taken. Means are over time. Empty if no engine has told of its load."""
        with self._lock:
            totals, self._totals = self._totals, _Totals()
        if not totals.seconds:
            return {}
        rates = totals.integrals | {"tokens_per_sec": totals.tokens.total}
        metrics = {name: total / totals.seconds for name, total in rates.items()}
        metrics |= {"cache_use_max": totals.fullest, "retractions": totals.retractions}
        return prefixed("rollout/engine/", metrics)

    def _follow(self, turn: _Turn, stopped: threading.Event) -> None:
        pause, shown_at, tokens_when_shown = _FIRST_PAUSE_SECONDS, 0.0, 0.0
        while not stopped.wait(min(pause, PROGRESS_SECONDS)):
            self._read()
            with self._lock:
                now, tokens = turn.seconds, turn.tokens.total
                is_due = not turn.is_over and now - shown_at >= PROGRESS_SECONDS
                line = self._line(turn, (tokens - tokens_when_shown) / (now - shown_at)) if is_due else None
            if line:
                logger.info("%s", line)
                shown_at, tokens_when_shown = now, tokens
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _read(self) -> None:
        with self._reading:
            before, loads, now = self._loads, self.read_loads(), time.monotonic()
            with self._lock:
                if loads:
                    self._add(before, loads, now - self._read_at)
                self._loads, self._read_at = loads, now

    def _add(self, before: Mapping[str, Load], loads: Mapping[str, Load], seconds: float) -> None:
        totals = self._totals
        # A restarted engine counts from 0 again.
        decoded = sum(max(0, loads[name].decoded - before[name].decoded) for name in loads.keys() & before.keys())
        for tokens in (self._turn.tokens, totals.tokens):
            tokens.decoded += decoded
        for readings in (before or loads, loads):
            for name, value in _levels(readings).items():
                totals.integrals[name] += value * seconds / 2
        totals.seconds += seconds
        totals.fullest = max(totals.fullest, *(load.cache_use for load in loads.values()))

    def _line(self, turn: _Turn, rate: float) -> str:
        done, wanted = turn.counts
        parts = [f"{turn.verb} for {_duration(turn.seconds)}"]
        parts += [f"{done} of {wanted} groups{turn.remark}"] if wanted else []
        requests = 0.0
        if self._loads:
            running, queued, cache_use = _levels(self._loads).values()
            requests = running + queued
            parts += [f"{rate:,.0f} tokens/s", f"{running:,} requests running, {queued:,} queued"]
            parts.append(f"cache {cache_use:.0%}")
        if left := seconds_left(turn.reached, turn.seconds, self._last_reached.get(turn.verb, {})):
            parts.append(f"about {_duration(left)} left")
        elif rate and (tokens := requests * (turn.length_limit or 0) - turn.tokens.total + turn.tokens.replied) > 0:
            parts.append(f"about {_duration(tokens / rate)} left if all reach the length limit")
        return " | ".join(parts)


def seconds_left(reached: Mapping[float, float], elapsed: float, last_time: Mapping[float, float]) -> float | None:
    """What the last batch took from this share on, since the slowest samples make the end long. Else by the pace."""
    first, share = min(reached, default=0.0), max(reached, default=0.0)
    if last_time:
        then = min((seconds for done, seconds in last_time.items() if done >= share), default=0.0) if share else 0.0
        if (left := last_time[1.0] - then - (elapsed - reached.get(share, 0.0))) > 0:
            return left
    return elapsed * (1 - share) / (share - first) if share > first else None


def _levels(loads: Mapping[str, Load]) -> Metrics:
    return {
        "running_requests": sum(load.running for load in loads.values()),
        "queued_requests": sum(load.queued for load in loads.values()),
        "cache_use_mean": fmean(load.cache_use for load in loads.values()),
    }


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
