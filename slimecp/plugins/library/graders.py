"""The steps of the built-in graders. The two tests of equality are our one, so neither pays for a wrong answer."""

import re
from typing import Any

from slimecp.graders.dapo import normalize_final_answer
from slimecp.graders.math import answers as math_answers
from slimecp.graders.math import checker as math_checker
from slimecp.graders.math.spelling import compact, respell

_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{")


def get_deepscaler_rule_based_reward(response: str, label: Any) -> int:
    return int(math_answers.grade_after_thinking(response, label))


def grade_answer_sympy(given_answer: str | None, ground_truth: Any) -> bool:
    truths = math_answers.label_texts(ground_truth)
    return given_answer is not None and any(math_checker.equivalent(given_answer, truth) for truth in truths)


def grade_answer_mathd(given_answer: str | None, ground_truth: Any) -> bool:
    """Equal as text once cleaned up."""
    is_same_text = mathd_normalize_answer(given_answer) == mathd_normalize_answer(str(ground_truth))
    return is_same_text and grade_answer_sympy(given_answer, ground_truth)


def mathd_normalize_answer(answer: str | None) -> str | None:
    if answer is None:
        return None
    name, equals, _ = answer.partition("=")
    text = compact(respell(answer)) if equals and len(name.strip()) > 2 else normalize_final_answer(answer)
    return r"\frac{1}{2}" if text == "0.5" else re.sub(r"^(-?\d+)/(\d+)$", r"\\frac{\1}{\2}", text)


def last_boxed_only_string(string: str) -> str | None:
    content = math_answers.last_boxed(string)
    return None if content is None else f"{_OPENING.findall(string)[-1]}{content}}}"


def remove_boxed(s: str | None) -> str | None:
    opening = _OPENING.match(s or "")
    return s[opening.end() : -1] if s and opening and s.endswith("}") else None


def remove_boxed_or_fail(s: str) -> str:
    if (content := remove_boxed(s)) is None:
        raise AssertionError(f"not a box: {s!r:.80}")  # slime's contract names this exception
    return content


def extract_boxed_answer(solution: str) -> str | None:
    return math_answers.last_boxed(solution)
