"""Reads the rows of a data file, whichever program saved it."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from slimecp.data.files.json_rows import read_json, read_json_lines
from slimecp.data.files.parquet_rows import read_parquet
from slimecp.data.files.row import Row
from slimecp.data.files.table_rows import read_table
from slimecp.errors import UsageError

__all__ = ["Row", "read_rows"]

_SLICED_PATH = re.compile(r"(?P<path>.*)@\[\s*(?P<start>-?\d+)?\s*:\s*(?P<stop>-?\d+)?\s*\]", re.DOTALL)


def read_rows(location: str, header_key: str, columns: Collection[str]) -> Iterable[Row]:
    """The rows of `file` or `file@[a:b]`. A table's header names `header_key`; keys beyond `columns` may be absent.

    With neither, a table's header is its first line, and every key is read.
    """
    match = _SLICED_PATH.fullmatch(location)
    path = Path(match["path"] if match else location).expanduser()
    if not path.exists():
        hint = " (a slice is written file@[start:stop], without a step)" if "@[" in str(path) else ""
        raise UsageError(f"{path} does not exist{hint}")
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name one data file")
    rows = _read(path, header_key, columns)
    if match is None:
        return rows
    start, stop = (None if bound is None else int(bound) for bound in match.group("start", "stop"))
    if (start or 0) < 0 or (stop or 0) < 0:  # counting first keeps the other rows out of memory
        start, stop, _ = slice(start, stop).indices(sum(1 for _ in _read(path, header_key, columns)))
    return islice(rows, start, stop)


def _read(path: Path, header_key: str, columns: Collection[str]) -> Iterator[Row]:
    match Path(path.name.lower().removesuffix(".gz")).suffix:
        case ".jsonl" | ".ndjson":
            return read_json_lines(path)
        case ".json":
            return read_json(path)
        case ".csv":
            return read_table(path, header_key, columns, usual_delimiter=",")
        case ".tsv" | ".tab":
            return read_table(path, header_key, columns, usual_delimiter="\t")
        case ".parquet" | ".pq":
            return read_parquet(path, columns)
    raise UsageError(f"{path} is not a .jsonl, .json, .csv, .tsv or .parquet file (the text formats may end in .gz)")
