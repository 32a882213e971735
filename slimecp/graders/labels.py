"""What the built-in graders take as a label."""

import ast
import numbers
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from slimecp.errors import UsageError

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_LIST_AS_TEXT = re.compile(rf"\[\s*{_QUOTED}(?:[,\s]+{_QUOTED})*\s*\]")
_OBJECT_AS_TEXT = re.compile(rf"\{{\s*{_QUOTED}\s*:")


def accepted_answers(label: Any) -> list[str]:
    """A list holds several right answers. A table stores it as text, such as `["NYC", "New York"]`."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if label is None:
        return []
    if isinstance(label, str) and _LIST_AS_TEXT.fullmatch(label.strip()):
        return [_unquoted(each) for each in re.findall(_QUOTED, label)]
    if isinstance(label, list | tuple) and not label:
        raise UsageError("the label is an empty list, so no answer is right")
    return [label_text(each) for each in (label if isinstance(label, list | tuple) else [label])]


def label_text(label: Any) -> str:
    if isinstance(label, Mapping) or (isinstance(label, str) and _OBJECT_AS_TEXT.match(label.strip())):
        field = "ground_truth" if "ground_truth" in label else "FIELD"
        raise UsageError(f"the label {label!r:.80} is an object; name the answer in it, as --label-key COLUMN.{field}")
    if not isinstance(label, str | numbers.Real | Decimal):
        raise UsageError(f"a label must be text, a number or a list of them, not {label!r:.80}")
    if isinstance(label, float):  # 1e-07 is not LaTeX, and 0.1 + 0.2 has noise in its 17th digit
        return format(Decimal(int(label) if label.is_integer() and abs(label) < 2**53 else f"{label:.15g}"), "f")
    return str(label)


def _unquoted(text: str) -> str:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text[1:-1]
