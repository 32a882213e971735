"""Reads a run's metrics and samples, as a crashed, resumed or still running job leaves them."""

import os
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slimecp.errors import UsageError
from slimecp.tracking.events_file import events_path
from slimecp.tracking.metrics_file import FORMAT_VERSION
from slimecp.tracking.report.events import Event, read_events
from slimecp.tracking.report.kept_samples import KeptSamples, index_samples
from slimecp.tracking.report.records import read_records
from slimecp.tracking.samples_file import samples_path
from slimecp.tracking.tracker import AXES

ROLLOUT_AXIS, EVAL_AXIS = "rollout/step", "eval/step"
_NOT_METRICS = {"format_version", "time", *AXES}
_EVALUATED_AFTER = "eval/rollouts_trained"  # of a score that may come after later rollouts
_LARGEST = 1e100  # anything beyond has diverged, and would overflow the charts' arithmetic

type Point = tuple[float, float | None]  # a step, and a value unless it was not finite


class NoMetricsYet(UsageError):
    """The job may still be starting."""


@dataclass
class Curve:
    axis: str = ROLLOUT_AXIS
    points: list[Point] = field(default_factory=list)
    marks: Sequence[tuple[float, str]] = ()  # where the run was interrupted, and how

    @property
    def values(self) -> list[float]:
        return [value for _, value in self.points if value is not None]

    def forget_from(self, step: float) -> None:
        while self.points and self.points[-1][0] >= step:
            self.points.pop()


@dataclass(frozen=True)
class Run:
    name: str
    path: Path  # of the metrics file
    curves: dict[str, Curve]
    samples: KeptSamples  # by rollout id
    unreadable_lines: int
    eval_samples: Mapping[str, KeptSamples]  # by rollouts done
    events: Sequence[Event]

    @property
    def rollout_steps(self) -> list[float]:
        curves = (curve for curve in self.curves.values() if curve.axis == ROLLOUT_AXIS)
        return sorted({step for curve in curves for step, _ in curve.points})

    def marks(self, axis: str) -> list[tuple[float, str]]:
        """Between the steps that came before and after each interruption, unless a later one undid it."""
        standing: list[Event] = []
        for event in (each for each in self.events if each.trains):
            standing = [*(each for each in standing if each.first_rollout_id <= event.first_rollout_id), event]

        def place(event: Event) -> float:
            if axis == EVAL_AXIS:
                return event.first_rollout_id
            return (event.first_rollout_id if axis == ROLLOUT_AXIS else event.first_train_step) - 0.5

        return [(place(each), "\n".join([each.summary, *each.notes])) for each in standing if each.first_rollout_id]


def metrics_files(paths: Sequence[Path | str]) -> list[Path]:
    """Each path is a run's folder, or its metrics file."""
    files = (path / "metrics.jsonl" if path.is_dir() else path for path in map(Path, paths))
    return list(dict.fromkeys(Path(os.path.abspath(file)) for file in files))


def read_runs(paths: Sequence[Path | str]) -> list[Run]:
    files = metrics_files(paths)
    try:
        return [_read_run(name, file) for name, file in zip(_names(files), files, strict=True)]
    except OSError as error:
        raise (NoMetricsYet if isinstance(error, FileNotFoundError) else UsageError)(
            f"cannot read {error.filename}: {error.strerror}. Give a job's --save folder, or its --metrics-file"
        ) from None


def _names(files: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    parts = [(file.parent if file.name == "metrics.jsonl" else file).parts for file in files]
    length = next(length for length in range(1, 10_000) if len({each[-length:] for each in parts}) == len(parts))
    return [str(Path(*each[-length:])) for each in parts]


def _read_run(name: str, path: Path) -> Run:
    curves: dict[str, Curve] = defaultdict(Curve)
    events = read_events(events_path(path))
    unreadable, last_rollout, steps_per_rollout, upcoming = 0, None, 1, deque(events)
    for offset, record in read_records(path, FORMAT_VERSION):
        while upcoming and upcoming[0].metrics_bytes <= offset:
            event = upcoming.popleft()
            steps_per_rollout = event.axis_steps_per_rollout
            if event.trains:
                last_rollout = event.first_rollout_id - 1
        axis = next((axis for axis in AXES if _number(record.get(axis)) is not None), None)
        if axis is None:
            unreadable += 1
            continue
        step = record[axis] // steps_per_rollout if axis in (ROLLOUT_AXIS, EVAL_AXIS) else record[axis]
        if axis == ROLLOUT_AXIS:
            last_rollout = step
        elif axis == EVAL_AXIS and _number(record.get(_EVALUATED_AFTER)) is not None:
            step = record[_EVALUATED_AFTER]
        elif axis == EVAL_AXIS and (step or last_rollout == 0):
            step += 1  # counted in rollouts done: the evaluations before and after the first one are both step 0
        _add(curves, axis, step, record)
    kept = {metric: curve for metric, curve in curves.items() if curve.points}
    if not kept:
        raise NoMetricsYet(f"{path} holds no metrics yet")
    samples, eval_samples = index_samples(samples_path(path))
    return Run(name, path, kept, samples, unreadable, eval_samples, events)


def _add(curves: dict[str, Curve], axis: str, step: float, record: dict[str, Any]) -> None:
    values = {
        metric: _number(value)
        for metric, value in record.items()
        if metric not in _NOT_METRICS and isinstance(value, int | float | None)
    }
    known = (curves[metric] for metric in values)
    if any(curve.points and curve.axis == axis and curve.points[-1][0] > step for curve in known):
        # The job resumed from an earlier checkpoint, so what it had logged since then was undone.
        for curve in curves.values():
            if curve.axis == axis:
                curve.forget_from(step)
            elif (axis, curve.axis) == (ROLLOUT_AXIS, EVAL_AXIS):
                curve.forget_from(step + 1)
    for metric, value in values.items():
        curve = curves[metric]
        if not curve.points:
            curve.axis = axis
        if curve.axis == axis:
            curve.forget_from(step)
            curve.points.append((step, value))


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else None
