"""The metrics file: one JSON object per line, with slime's metric names as keys."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slimecp.config import Config

FORMAT_VERSION = 1


class MetricsFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)
        self._mid_line = _ends_mid_line(path)

    def write(self, metrics: Mapping[str, Any], axis: str) -> None:
        record = {"format_version": FORMAT_VERSION, "time": round(time.time(), 3), **metrics}
        line = json.dumps(_strict(record), allow_nan=False).encode() + b"\n"
        if self._mid_line:  # a killed job or a full disk cut the last line short; it must not spoil this one
            line = b"\n" + line
        self._mid_line = True
        while line:
            line = line[self._file.write(line) :]
        self._mid_line = False

    def close(self, failed: bool) -> None:
        self._file.close()


def regular_metrics_file(config: Config) -> Path | None:
    """The job's, if other files may go beside it. Nothing belongs beside /dev/stdout."""
    name = config.tracking.metrics_file
    return Path(name) if name and Path(name).is_file() else None


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    file = MetricsFile(path)
    try:
        file.write(record, axis="")
    finally:
        file.close(failed=False)


def _ends_mid_line(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null. orjson refuses long integers and broken emoji."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value if value is None or isinstance(value, int | str) else str(value)
