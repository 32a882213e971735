"""Opens a text file in the encoding and compression that its first bytes show."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from slimecp.errors import UsageError
from slimecp.generation.files import row

_ENCODING_BY_MARK = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Line ends are kept as they are. Bytes that are not UTF-8 become surrogates, for `check_decoded` to locate."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            encoding = _encoding(stream.peek(4)[:4])
            errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
            yield stack.enter_context(io.TextIOWrapper(stream, encoding, errors, newline=""))
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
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
        raise UsageError(f"{path}, line {line}: byte 0x{byte:02x} is not UTF-8; save the file as UTF-8") from None


def _encoding(start: bytes) -> str:
    for mark, encoding in _ENCODING_BY_MARK.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside each ASCII character.
    if start[1::2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[0::2] == b"\0\0" else "utf-8-sig"
