"""Rows of JSON Lines files and of JSON arrays.

The standard decoder is used because it keeps integers of any size exact.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from slimecp.data.files import row
from slimecp.data.files.row import MAX_NESTING, Row, nests_too_deeply, row_error
from slimecp.data.files.text import check_decoded, open_text, read_lines

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is unambiguous
_SPACE = re.compile(r"[\s\ufeff]*")
_CHUNK_CHARACTERS = 2**20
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
    """An array of objects, or objects one after another. The file is never held whole."""
    with open_text(path) as stream:
        cursor = _Cursor(path, stream)
        in_array = cursor.skip("[")
        number = 0
        while cursor.peek() not in ("", "]"):
            number += 1
            line = cursor.line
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
    """A position in a stream of JSON values."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.line = 1
        self._path = path
        self._stream = stream
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def decode(self) -> tuple[Any, str]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # An error far from the end of what was read cannot be cured by reading on.
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut_short and len(self._text) - self._position > row.MAX_ROW_CHARACTERS:
                    raise ValueError(f"longer than the limit of {row.MAX_ROW_CHARACTERS:,} characters") from None
                if not cut_short or not self._read_more():
                    raise
            else:
                text = self._text[self._position : end]
                self._advance(end)
                return value, text

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        more = self._stream.read(max(_CHUNK_CHARACTERS, len(rest)))  # doubling keeps a long row linear
        check_decoded(self._path, more, self.line + rest.count("\n"))
        self._text, self._position = rest + more, 0
        return bool(more)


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
