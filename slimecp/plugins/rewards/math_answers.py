"""Finds the boxed answer of a response and compares it with the label."""

import re
from decimal import Decimal
from typing import Any

from slimecp.plugins.rewards import math_checker

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")  # an escaped brace is matched whole, and so not counted
_PLAIN_NUMBER = re.compile(r"[-+]?([0-9]+|[0-9]{1,3}(,[0-9]{3})+)(\.[0-9]+)?")
_MAX_ANSWER_CHARACTERS = 2000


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
    """`label` may be boxed itself, or be a list of acceptable answers."""
    answer = last_boxed(response)
    if answer is None or label is None:
        return False
    truths = [_label_text(each) for each in (label if isinstance(label, list) else [label])]
    return any(_equivalent(answer.strip(), truth) for truth in truths if truth)


def grade_after_thinking(response: str, label: Any) -> bool:
    if "</think>" in response:
        return grade_boxed(response.rpartition("</think>")[2], label)
    pieces = response.split("###Response")
    return len(pieces) > 1 and grade_boxed(pieces[1], label)


def _label_text(label: Any) -> str:
    text = format(Decimal(repr(label)), "f") if type(label) is float else str(label)  # 1e-07 is not LaTeX
    return (last_boxed(text) or text).strip()


def _equivalent(answer: str, truth: str) -> bool:
    if answer.replace(" ", "") == truth.replace(" ", ""):
        return True
    if not answer or len(answer) > _MAX_ANSWER_CHARACTERS:
        return False
    if _PLAIN_NUMBER.fullmatch(answer) and _PLAIN_NUMBER.fullmatch(truth):
        return Decimal(answer.replace(",", "")) == Decimal(truth.replace(",", ""))
    return math_checker.equivalent(answer, truth)
