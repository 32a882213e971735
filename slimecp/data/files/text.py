"""Opens a text file in the encoding and compression that its first bytes show."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from slimecp.data.files import row
from slimecp.errors import UsageError

_HOW_TO_SAVE = 'save the file as UTF-8 (in Excel, as "CSV UTF-8"), or convert it with iconv'


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Line ends are kept as they are. Bytes that are not UTF-8 become surrogates, for `check_decoded` to locate."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            encoding = json.detect_encoding(stream.peek(4)[:4])
            yield stack.enter_context(io.TextIOWrapper(stream, encoding, "surrogateescape", newline=""))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not valid {error.encoding}: {error.reason}; {_HOW_TO_SAVE}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None


def read_lines(path: Path) -> Iterator[str]:
    """Only CR and LF end a line; `str.splitlines` would also cut text at U+2028."""
    with open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(row.MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > row.MAX_ROW_CHARACTERS:
                raise UsageError(
                    f"{path}, line {number}: longer than the limit of {row.MAX_ROW_CHARACTERS:,} characters"
                )
            check_decoded(path, line, number)
            yield line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks


def check_decoded(path: Path, text: str, first_line: int) -> None:
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        byte = ord(text[error.start]) & 0xFF
        raise UsageError(f"{path}, line {line}: byte 0x{byte:02x} is not UTF-8; {_HOW_TO_SAVE}") from None
