"""One row of a data file, and the limits on it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from slimecp.errors import UsageError

MAX_ROW_CHARACTERS = 2**28  # about fifty times the text of a million tokens
MAX_NESTING = 100


class Row(NamedTuple):
    path: Path
    number: int  # from 1, without headers and blank lines
    line: int | None  # where the row starts in a text file
    values: dict[str, Any]
    keys: Collection[str]  # all that the row has; `values` may hold only the wanted ones
    only_text: bool = False  # a table has no other way to hold a list than as JSON text

    def error(self, problem: str) -> UsageError:
        return row_error(self.path, self.number, self.line, problem)


def row_error(path: Path, number: int, line: int | None, problem: str) -> UsageError:
    place = f"row {number}" if line in (None, number) else f"row {number} (line {line})"
    return UsageError(f"{path}, {place}: {problem}")


def column_names(key: str) -> list[str]:
    """The columns that may hold a dotted key, longest first: `a.b` is a column of that name, or a field of `a`."""
    return [key.rsplit(".", cuts)[0] for cuts in range(key.count(".") + 1)]


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True


def too_long() -> str:
    return f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
