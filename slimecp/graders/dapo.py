"""The grader for DAPO-Math, whose responses end with a line `Answer: <integer>`."""

import re
from typing import Any

from slimecp.graders.math import checker as math_checker
from slimecp.graders.math.answers import label_texts, last_boxed
from slimecp.graders.math.spelling import respell
from slimecp.graders.math.units import read_quantity
from slimecp.graders.stop_tokens import without_end_marks

INVALID = "[INVALID]"

_ANSWER_MARK = re.compile(r"answer[\s*]{0,8}:", re.IGNORECASE)
_FORMULA = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_REMARK = re.compile(r"(?<=[\d$})*.]) +\((?=[a-zA-Z]{2})[^()]*\)\.?$")
_LEAD_IN = re.compile(r"[a-zA-Z ]+ (?:is|are) ")
_DOUBT = re.compile(r"\b(?:or|not|nor|than|least|most|maybe|wrong|incorrect)\b|n't\b", re.IGNORECASE)


def compute_score(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    correct, prediction = verify(solution_str, ground_truth, strict_box_verify)
    return {"score": 1.0 if correct else -1.0, "acc": correct, "pred": prediction}


def verify(solution_str: str, answer: Any, strict_box_verify: bool = False) -> tuple[bool, str | None]:
    if strict_box_verify:
        score, prediction = is_correct_strict_box(solution_str, answer)
        return score == 1, prediction
    return is_correct_minerva(without_end_marks(solution_str)[-300:], answer)


def is_correct_strict_box(pred: str, gt: Any) -> tuple[int, str | None]:
    prediction = last_boxed(without_end_marks(pred)[-100:])
    return 1 if prediction == str(gt) else -1, prediction


def is_correct_minerva(solution_str: str, gt: Any) -> tuple[bool, str]:
    truths = label_texts(gt)
    _, *after_marks = _ANSWER_MARK.split(without_end_marks(solution_str))
    if not after_marks or not (stated := _stated(after_marks[-1])):
        return False, INVALID
    return any(math_checker.equivalent(stated, truth) for truth in truths), normalize_final_answer(stated)


def normalize_final_answer(text: str) -> str:
    """The bare value, for showing and for counting votes: no name before it, no unit, no wrapper."""
    value = read_quantity(respell(_stated(without_end_marks(str(text)))).rpartition("=")[2].strip()).value
    value = re.sub(r"\\text\{([^{}]*)\}", r"\1", value)
    return value.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+", value) else value


def _stated(text: str) -> str:
    """The answer on the first line. A line that hedges is kept whole, and so equals no label."""
    text = text.lstrip("* \t\r\n")
    display = _FORMULA.match(text) if text.startswith(("$$", r"\[")) else None
    end = text.find("\n", display.end() if display else 0)
    line = re.sub(r"(?<![\d)])\*\*|\*\*(?![\d(])", "", text[: end if end >= 0 else None]).strip(' \t\r"`')
    if _DOUBT.search(line):
        return line
    line = _REMARK.sub("", line)
    formulas = ["".join(groups) for groups in _FORMULA.findall(line)]
    rest = _FORMULA.sub("", line)
    if len(formulas) == 1 and not re.search(r"[\d=+/^\\-]|illion|thousand|hundred", rest):
        return formulas[0].strip()
    lead_in = _LEAD_IN.match(line)
    return line[lead_in.end() :] if lead_in else line
