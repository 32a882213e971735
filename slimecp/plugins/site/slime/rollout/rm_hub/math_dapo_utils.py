from slimecp.graders.dapo import (
    compute_score,
    is_correct_minerva,
    is_correct_strict_box,
    normalize_final_answer,
    verify,
)
from slimecp.plugins.library.graders import last_boxed_only_string
from slimecp.plugins.library.graders import remove_boxed_or_fail as remove_boxed

__all__ = [
    "compute_score",
    "is_correct_minerva",
    "is_correct_strict_box",
    "last_boxed_only_string",
    "normalize_final_answer",
    "remove_boxed",
    "verify",
]
