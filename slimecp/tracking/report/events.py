"""Reads a run's launches and restarts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slimecp.tracking.events_file import EVENTS_VERSION
from slimecp.tracking.report.records import read_records

_COUNTS = ("first_rollout_id", "first_train_step", "axis_steps_per_rollout", "metrics_bytes")
_VERBS = {
    "start": "Started",
    "resume": "Resumed",
    "restart": "Trainer restarted, and went on",
    "evaluation": "Evaluated",
}


@dataclass(frozen=True)
class Event:
    kind: str
    time: float
    first_rollout_id: int
    first_train_step: int
    axis_steps_per_rollout: int  # above 1 under --wandb-always-use-train-step
    metrics_bytes: int  # what the metrics file held by then
    notes: Sequence[str]
    given: Mapping[str, str]
    defaults: Mapping[str, str]

    @property
    def trains(self) -> bool:
        return self.kind != "evaluation"

    @property
    def summary(self) -> str:
        place = f"after rollout {self.first_rollout_id:,}" if self.first_rollout_id else "from the beginning"
        return f"{_VERBS[self.kind]} {place}"


def read_events(path: Path) -> list[Event]:
    """Runs from before there was such a file have none."""
    events: list[Event] = []
    for _, record in read_records(path, EVENTS_VERSION) if path.exists() else ():
        if event := _event(record):
            # Those of a metrics file that was deleted since are of another run.
            events = [*(each for each in events if each.metrics_bytes <= event.metrics_bytes), event]
    return events


def _event(record: dict[str, Any]) -> Event | None:
    try:
        first, step, axis_steps, size = (int(record[name]) for name in _COUNTS)
        given, defaults = ({k: str(v) for k, v in record.get(name, {}).items()} for name in ("given", "defaults"))
        notes, kind = [str(note) for note in record["notes"]], record["event"]
        event = Event(kind, float(record["time"]), first, step, max(axis_steps, 1), size, notes, given, defaults)
        return event if kind in _VERBS else None
    except (KeyError, TypeError, ValueError, AttributeError):  # a torn line
        return None
