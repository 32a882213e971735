"""Reads the lines of a text file."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slimecp.data.files import row
from slimecp.errors import UsageError


def read_lines(path: Path, limited: bool = True) -> Iterator[str]:
    """Line ends are kept. Only CR and LF end a line; `str.splitlines` would also cut text at U+2028."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    size, number = row.MAX_ROW_CHARACTERS + 1 if limited else -1, 1
    try:
        with opener(path, "rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="")
            while line := text.readline(size):
                if len(line) == size:
                    raise UsageError(f"{path}, line {number}: {row.too_long()}")
                yield line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
                number += 1
    except UnicodeDecodeError as error:
        number += error.object[: error.start].decode(error.encoding).count("\n")
        raise UsageError(
            f"{path}, line {number}: byte 0x{error.object[error.start]:02x} is not valid {error.encoding}; "
            'save the file as UTF-8 (in Excel, as "CSV UTF-8"), or convert it with iconv'
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None
