"""Reads a file of JSON lines, as a crashed or still running job leaves it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slimecp.errors import UsageError


def read_records(path: Path, newest_version: int, start: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its offset in the file. A line that is torn or foreign comes as an empty record."""
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            offset, start = start, start + len(line)
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            record = record if isinstance(record, dict) else {}
            if isinstance(version := record.get("format_version"), int | float) and version > newest_version:
                raise UsageError(f"{path} has format version {version}; upgrade slimecp to read it")
            yield offset, record
