from slimecp.graders.math.answers import grade_boxed as grade_answer_verl
from slimecp.graders.math.answers import last_boxed as extract_answer
from slimecp.plugins.library.graders import (
    extract_boxed_answer,
    grade_answer_mathd,
    grade_answer_sympy,
    last_boxed_only_string,
    mathd_normalize_answer,
    remove_boxed,
)

__all__ = [
    "extract_answer",
    "extract_boxed_answer",
    "grade_answer_mathd",
    "grade_answer_sympy",
    "grade_answer_verl",
    "last_boxed_only_string",
    "mathd_normalize_answer",
    "remove_boxed",
]
