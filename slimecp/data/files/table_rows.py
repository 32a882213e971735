"""Rows of CSV and TSV files. Every cell stays text, so the label `012` is not the number 12."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from slimecp.data.files import row
from slimecp.data.files.row import Row, column_names, row_error
from slimecp.data.files.text import read_lines
from slimecp.errors import UsageError

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 50


def read_table(path: Path, header_key: str, columns: Collection[str], usual_delimiter: str) -> Iterator[Row]:
    """The header is the line that names `header_key` and most of `columns`; titles above it are passed over."""
    csv.field_size_limit(max(csv.field_size_limit(), row.MAX_ROW_CHARACTERS))
    lines = read_lines(path)
    top = list(islice(lines, _MAX_LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top):
        return
    header_line, delimiter, names = _find_header(path, top, header_key, columns, usual_delimiter)
    header_cells = _split(top[header_line - 1], delimiter)
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
        raise UsageError(f"{path}, line {header_line}: the header has more than one column named {repeated[0]!r}")
    # Only a file typed as `a, b` has padding; elsewhere a leading space belongs to the cell.
    padded = delimiter + " " in top[header_line - 1]
    reader = csv.reader(chain(top[header_line:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    number = 0
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f'{error}; a cell that holds quotes must be quoted itself, with each inner " doubled'
            raise row_error(path, number + 1, line, problem) from None
        if cells is None:
            return
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped == header_cells:  # joined files repeat their header
            continue
        number += 1
        if any(stripped[len(names) :]):
            problem = f"{len(cells)} cells under {len(names)} column names; quote a cell that holds {delimiter!r}"
            raise row_error(path, number, line, problem)
        values = {name: cell.replace("\r\n", "\n") for name, cell in zip(names, cells, strict=False) if name}
        yield Row(path, number, line, values, values, only_text=True)


def _find_header(
    path: Path, top: list[str], key: str, columns: Collection[str], usual_delimiter: str
) -> tuple[int, str, list[str]]:
    """Its line number, its delimiter and its names, those of `columns` spelt as there."""
    candidates = [
        (number, delimiter, _respelt(_split(line, delimiter), columns))
        for number, line in enumerate(top, start=1)
        for delimiter in usual_delimiter + _DELIMITERS
    ]
    if not key:
        first = next(number for number, line in enumerate(top, start=1) if line.strip())
        return max((each for each in candidates if each[0] == first), key=lambda header: len(header[2]))
    if headers := [candidate for candidate in candidates if set(column_names(key)) & set(candidate[2])]:
        return max(headers, key=lambda header: len(set(columns).intersection(header[2])))
    filled = [[name for name in names if name] for _, _, names in candidates]
    likeliest = next((names for names in filled if len(names) > 1), max(filled, key=len))
    shown = ", ".join(repr(name[:40]) for name in likeliest)
    raise UsageError(f"{path}: no header row has a column {key!r}; the columns are {shown}")


def _respelt(names: list[str], columns: Collection[str]) -> list[str]:
    absent = {column.casefold(): column for column in columns if column not in names}
    return [name if name in columns else absent.get(name.casefold(), name) for name in names]


def _split(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
