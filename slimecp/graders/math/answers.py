"""Finds the boxed answer of a response and compares it with the label."""

import re
from typing import Any

from slimecp.graders.labels import accepted_answers
from slimecp.graders.math import checker as math_checker

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")  # an escaped brace is matched whole, and so not counted


def last_boxed(text: str) -> str | None:
    """The content of the last `\\boxed{...}`, or None if there is none or it is not closed."""
    start = max((box.end() for box in _BOX.finditer(text)), default=None)
    if start is None:
        return None
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()]
    return None


def grade_boxed(response: str, label: Any) -> bool:
    answer = last_boxed(response)
    return answer is not None and any(math_checker.equivalent(answer, truth) for truth in label_texts(label))


def grade_after_thinking(response: str, label: Any) -> bool:
    if "</think>" in response:
        return grade_boxed(response.rpartition("</think>")[2], label)
    pieces = response.split("###Response")
    return len(pieces) > 1 and grade_boxed(pieces[1], label)


def label_texts(label: Any) -> list[str]:
    """A label may be boxed itself, or end as GSM8K's do, with `#### 18`."""
    texts = (last_boxed(text) or text.rpartition("#### ")[2] for text in accepted_answers(label))
    return [text.strip() for text in texts if text.strip()]
