"""The multiple-choice grader."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from slimecp.errors import UsageError
from slimecp.graders.labels import label_text
from slimecp.graders.stop_tokens import without_end_marks

# Gaps are bounded, so that a response of endless white space cannot make matching quadratic.
_GAP = r"(?:[\s:*($\[{=-]|\\(?:boxed|text|textbf|mathrm|mathbf|\()){0,16}"
_LETTER = r"\b([A-Z]|[a-z](?! \w))\b(?!['\u2019]\w)"
_OPTION = rf"(?:(?i:option|choice|letter){_GAP})?"
_CLOSING = r"[\s)*}$\]]{0,8}"
_CHOSEN = r"(?i:answer|(?:correct|right|best|final|my)\s(?:option|choice|one)|\bI\s(?:choose|pick|select))"
# The first kind that a response holds decides, by its last instance.
_STATEMENTS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"(?:{_CHOSEN}[*\s]{{0,8}}(?i:is|would\sbe|must\sbe|should\sbe|:)|\\boxed){_GAP}{_OPTION}{_LETTER}",
        rf"{_CHOSEN}{_GAP}{_OPTION}{_LETTER}|\b([A-Z]){_CLOSING}(?i:is\s{{1,8}}(?:the\s{{1,8}})?(?:correct|right|best|answer))",
        r"^[ *(]{0,8}([A-Z])[ *).]{0,8}$",
        rf"(?i:option|choice)(?i:\s{{1,8}}is)?{_GAP}{_LETTER}",
        r"\b([A-Z])\b(?!['\u2019]\w)",
    )
]
_DISMISSED_AFTER = re.compile(
    rf"(?:{_CLOSING}(?:,|and|or|, and|, or)\s\(?[A-Z]\b){{0,9}}{_CLOSING}(?:\([^()\n]{{0,80}}\)\s?)?[:-]?\s?"
    r"(?i:(?:is|are|was|would\sbe|seems|must\sbe|can\sbe)\s(?:\w+ly\s|also\s)?"
    r"(?:wrong|incorrect|not|false|ruled|eliminated|excluded|invalid|impossible|tempting|a\sdistractor)"
    r"|isn't|aren't|cannot|can't|does\snot|doesn't|do\snot|fails?\b|wrong|incorrect)"
)
_DISMISSED_BEFORE = re.compile(
    r"(?i:\b(?:not|nor|neither|unlike|than|except|instead\sof|rules?\sout|eliminates?|if|wrong|incorrect))"
    r"(?i:\s(?:the|be)){0,2}[\s*(]{0,4}(?i:(?:option|choice|answer)s?[\s*(]{0,4})?\Z"
)
_ALTERNATIVE = re.compile(rf"{_CLOSING}(?:,|/|or|and)[\s*(]{{0,4}}([A-Z])\b")
_ORDINARY_WORD = re.compile(r"[AI] (?!is\b|and\b|or\b|because\b|since\b|as\b)[a-z]")


class _Key(NamedTuple):
    letters: list[str]
    texts: list[str]
    correct: str | None  # None if the label is the answer's text, and there are no choices to find it among


def grade(response: str, label: Any, metadata: Mapping[str, Any] | None = None) -> float:
    key = _read_key(label, metadata or {})
    conclusion = without_end_marks(response).rpartition("</think>")[2]
    if key.correct and (chosen := _chosen_letter(conclusion, key.letters)) is not None:
        return float(chosen == key.correct)
    choices = dict(zip(key.letters, key.texts, strict=False))
    answer = choices.get(key.correct, "") if key.correct else _plain("" if label is None else label)
    text = f" {_plain(conclusion)} "
    # Naming every choice is not choosing one.
    others = [other for other in key.texts if other and f" {other} " not in f" {answer} "]
    return float(bool(answer) and f" {answer} " in text and not any(f" {other} " in text for other in others))


def check_label(label: Any, metadata: Mapping[str, Any] | None) -> None:
    key = _read_key(label, metadata or {})
    if key.correct is None and (key.texts or not isinstance(label, str) or len(label.strip()) == 1):
        raise UsageError(
            f"the label {label!r:.60} is not one of the letters {''.join(key.letters)}, nor an index or a choice"
        )


def _read_key(label: Any, metadata: Mapping[str, Any]) -> _Key:
    choices = metadata.get("choices") or []
    texts = [_plain(choice) for choice in (choices.values() if isinstance(choices, Mapping) else choices)]
    letters = [
        str(each).upper() for each in metadata.get("valid_letters") or string.ascii_uppercase[: len(texts) or 10]
    ]
    return _Key(letters, texts, _correct_letter(metadata.get("correct_letter") or label, letters, texts))


def _correct_letter(label: Any, letters: Sequence[str], texts: Sequence[str]) -> str | None:
    if label is None:
        return None
    if isinstance(label, int | float) and label in range(len(letters)):
        return letters[int(label)]
    text = label_text(label)
    if (letter := (re.sub(r"\\boxed", "", text).strip(" \n(){}.")).upper()) in letters:
        return letter
    return dict(zip(texts, letters, strict=False)).get(_plain(text))


def _chosen_letter(text: str, letters: Sequence[str]) -> str | None:
    """Empty if the response gives two letters at once."""
    for pattern in _STATEMENTS:
        for match in reversed(list(pattern.finditer(text))):
            start, end = match.span(match.lastindex or 0)
            letter = text[start:end].upper()
            is_a_word = _ORDINARY_WORD.match(text, start) and (letter == "I" or pattern is _STATEMENTS[-1])
            if letter not in letters or is_a_word or _is_dismissed(text, match.start(), end, pattern is _STATEMENTS[0]):
                continue
            other = _ALTERNATIVE.match(text, end)
            is_hedged = other and other[1] in letters and not _ORDINARY_WORD.match(text, other.start(1))
            return "" if other and is_hedged and not _DISMISSED_AFTER.match(text, other.end()) else letter
    return None


def _is_dismissed(text: str, start: int, end: int, is_stated: bool) -> bool:
    """In `The answer is B, and A is wrong`, what follows the comma is not about B."""
    after = None if is_stated else _DISMISSED_AFTER.match(text, end)
    return bool(after and "\n" not in after[0]) or bool(_DISMISSED_BEFORE.search(text, max(0, start - 40), start))


def _plain(text: Any) -> str:
    return " ".join(re.findall(r"(?<!\w)-?\d+(?:\.\d+)?(?!\w)|\w+", str(text).lower()))
