"""Rows of JSON Lines files and of JSON arrays.

The standard decoder is used because it keeps integers of any size exact.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slimecp.data.files import row
from slimecp.data.files.row import MAX_NESTING, Row, nests_too_deeply, row_error
from slimecp.data.files.text import read_lines

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is unambiguous
_SPACE = re.compile(r"[\s\ufeff]*")
_TOO_DEEP = f"nested more than the limit of {MAX_NESTING} levels"


def read_json_lines(path: Path) -> Iterator[Row]:
    number = 0
    for line_number, line in enumerate(read_lines(path), start=1):
        text = line.strip()
        if not text:
            continue
        if number == 0 and (text.startswith("[") or text == "{"):  # an array or indented objects, misnamed
            yield from read_json(path)
            return
        number += 1
        try:
            value = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise row_error(path, number, line_number, _describe(error)) from None
        yield _as_row(path, number, line_number, value, text)


def read_json(path: Path) -> Iterator[Row]:
    """An array of objects, or objects one after another. Each is decoded alone, so that an error names its row."""
    cursor = _Cursor("".join(read_lines(path, limited=False)))
    in_array, number = cursor.skip("["), 0
    while cursor.peek() not in ("", "]"):
        number, line = number + 1, cursor.line
        try:
            value, text = cursor.decode()
        except (ValueError, RecursionError) as error:
            raise row_error(path, number, line, _describe(error)) from None
        yield _as_row(path, number, line, value, text)
        if in_array and not cursor.skip(",") and cursor.peek() not in ("", "]"):
            raise row_error(path, number + 1, cursor.line, "a comma is missing before this row")
    if in_array and not cursor.skip("]"):
        raise row_error(path, number + 1, cursor.line, "the file ends before the array's closing ]")
    if cursor.peek():
        raise row_error(path, number + 1, cursor.line, f"unexpected {cursor.peek()!r} after the last row")


class _Cursor:
    """A position among JSON values."""

    def __init__(self, text: str) -> None:
        self.line, self._text, self._position = 1, text, 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        if space := _SPACE.match(self._text, self._position):
            self._advance(space.end())
        return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def decode(self) -> tuple[Any, str]:
        value, end = _DECODER.raw_decode(self._text, start := self._position)
        if end - start > row.MAX_ROW_CHARACTERS:
            raise ValueError(row.too_long())
        self._advance(end)
        return value, self._text[start:end]

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position


def _as_row(path: Path, number: int, line: int, value: Any, text: str) -> Row:
    if not isinstance(value, dict):
        raise row_error(path, number, line, f"expected a JSON object, found {text[:60]!r}")
    if text.count("[") + text.count("{") > MAX_NESTING and nests_too_deeply(value):
        raise row_error(path, number, line, _TOO_DEEP)
    return Row(path, number, line, value, value)


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        nearby = error.doc[max(0, error.pos - 30) : error.pos + 30]
        hint = "; a backslash, as in LaTeX, is written twice in JSON" if "escape" in error.msg else ""
        return f"not valid JSON: {error.msg.removesuffix(' at')} near {nearby!r}{hint}"
    return _TOO_DEEP if isinstance(error, RecursionError) else str(error)
