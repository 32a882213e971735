"""The multiple-choice grader."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

# Gaps are bounded, so that a response of endless white space cannot make matching quadratic.
_STATED_LETTERS = (
    re.compile(r"(?i:answer|option|choice)(?i:\s{0,8}is)?[\s:*($]{0,16}(?:\\boxed\{)?\b([A-Z]|[a-z](?! \w))\b"),
    re.compile(r"\b([A-Z])[\s)*]{1,8}(?i:is\s{1,8}(?:the\s{1,8})?correct)"),
)
_LONE_CAPITAL = re.compile(r"\b([A-Z])\b")


def grade(response: str, label: Any, metadata: Mapping[str, Any]) -> float:
    choices = metadata.get("choices") or []
    texts = [_plain(choice) for choice in (choices.values() if isinstance(choices, Mapping) else choices)]
    letters = [
        str(each).upper() for each in metadata.get("valid_letters") or string.ascii_uppercase[: len(texts) or 10]
    ]
    correct = _correct_letter(metadata.get("correct_letter") or label, letters, texts)
    conclusion = response.rpartition("</think>")[2]
    if correct and (chosen := _chosen_letter(conclusion, letters)):
        return float(chosen == correct)
    answer = dict(zip(letters, texts, strict=False)).get(correct, "") if correct else _plain(label or "")
    return float(bool(answer) and f" {answer} " in f" {_plain(conclusion)} ")


def _correct_letter(label: Any, letters: Sequence[str], texts: Sequence[str]) -> str | None:
    if isinstance(label, int | float):
        return letters[int(label)] if 0 <= label < len(letters) else None
    if (letter := str(label).strip().upper()) in letters:
        return letter
    return dict(zip(texts, letters, strict=False)).get(_plain(label))


def _chosen_letter(text: str, letters: Sequence[str]) -> str | None:
    for pattern in (*_STATED_LETTERS, _LONE_CAPITAL):
        if found := [letter.upper() for letter in pattern.findall(text) if letter.upper() in letters]:
            return found[-1]
    return None


def _plain(text: Any) -> str:
    return " ".join(re.findall(r"\w+", str(text).lower()))
