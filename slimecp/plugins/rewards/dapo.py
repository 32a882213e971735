"""The grader for DAPO-Math, whose responses end with a line `Answer: <integer>`."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

from slimecp.plugins.rewards.math_answers import last_boxed

_ANSWER_LINE = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)
_WRAPPER = re.compile(r"\\(?:boxed|text|textbf|mathbf|mathrm|mbox)\s*\{([^{}]*)\}")
_NOISE = re.compile(
    r"<\|[a-z_]+\|>|\^\{?\\circ\}?|\\[$!,; ]|\{,\}|[$\"]|(?<![a-z])(?:an?\s|(?:square|way|integer|dollar|mph|inch(?:e)?"
    r"|hour|km|unit|point|feet|minute|digit|cent|degree|cm|gm|pound|meter|meal|edge|student|multiple)s?(?![a-z]))"
)


def compute_score(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    if strict_box_verify:
        prediction = last_boxed(solution_str[-100:])
        correct = prediction == str(ground_truth)
    else:
        answers = _ANSWER_LINE.findall(solution_str[-300:])
        prediction = _normalise(answers[-1]) if answers else "[INVALID]"
        correct = prediction == _as_integer(_normalise(str(ground_truth)))
    return {"score": 1.0 if correct else -1.0, "acc": correct, "pred": prediction}


def _normalise(answer: str) -> str:
    answer = answer.rpartition("=")[2]
    if (boxed := last_boxed(answer)) is not None:
        answer = boxed
    answer = "".join(_NOISE.sub("", _WRAPPER.sub(r" \1 ", answer)).split())
    return answer.replace(",", "") if re.fullmatch(r"-?[0-9,]+", answer) else answer


def _as_integer(label: str) -> str:
    """`18.0` becomes `18`. Any other label is compared as text."""
    try:
        number = Decimal(label)
    except InvalidOperation:
        return label
    return format(number.to_integral(), "f") if number.is_finite() and number == number.to_integral() else label
