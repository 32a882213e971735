"""Each launch of a job and each restart of its trainer, kept beside the metrics file for `slimecp report`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from slimecp.config import Config
from slimecp.config.redaction import redacted
from slimecp.config.settings import named_settings
from slimecp.tracking.metrics_file import append_record, regular_metrics_file

logger = logging.getLogger(__name__)

EVENTS_VERSION = 1

type EventKind = Literal["start", "resume", "restart"]


def events_path(metrics_file: Path) -> Path:
    return metrics_file.with_suffix(".events.jsonl")


def append_event(config: Config, kind: EventKind, first_rollout_id: int, notes: Sequence[str]) -> None:
    """`notes` say what changed, or why. A failure to write never ends the job."""
    if not (metrics_file := regular_metrics_file(config)):
        return
    steps = config.rollout.num_steps_per_rollout
    record: dict[str, Any] = {
        "format_version": EVENTS_VERSION,
        "event": "evaluation" if config.only_evaluates else kind,
        "notes": redacted(notes),
        "first_rollout_id": first_rollout_id,
        "first_train_step": first_rollout_id * steps,
        "axis_steps_per_rollout": steps if config.tracking.wandb_always_use_train_step else 1,
    }
    if kind != "restart" and not config.only_evaluates:
        record["given"], record["defaults"] = named_settings(config)
    try:
        append_record(events_path(metrics_file), record | {"metrics_bytes": metrics_file.stat().st_size})
    except OSError as error:
        logger.warning("Could not note the %s beside %s: %s", kind, metrics_file, error)
