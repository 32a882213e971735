"""Reads a list or an object that was saved as text: as JSON, or as pandas prints it."""

import ast
import json
import re
from typing import Any

from slimecp.data.files.row import MAX_NESTING, nests_too_deeply, without_nulls

# pandas prints what it read from Parquet as NumPy does: `array([...], dtype=object)`, and no commas in the outer list.
_STRING_OR_NUMPY = re.compile(
    r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")|(\}\s+(?=\{))|(\bnan\b)|\barray(?=\()|,\s*dtype=\w+(?=\))"""
)


def parse_structure(text: str) -> Any:
    """Raises ValueError, whose message goes on from `the value is`."""
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise ValueError(f"nested more than the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        try:
            value = _python_literal(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError(f"text that is not valid JSON: {error}") from None
    if nests_too_deeply(value):
        raise ValueError(f"nested more than the limit of {MAX_NESTING} levels")
    return value


def _python_literal(text: str) -> Any:
    plain = _STRING_OR_NUMPY.sub(lambda found: found[1] or ("}, " if found[2] else "None" if found[3] else ""), text)
    value = ast.literal_eval(plain)
    return value if plain == text else without_nulls(value)  # NumPy's marks show that Parquet has padded it
