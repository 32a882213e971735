from slimecp.plugins.rewards.math_answers import grade_boxed as grade_answer_verl
from slimecp.plugins.rewards.math_answers import last_boxed as extract_answer

__all__ = ["extract_answer", "grade_answer_verl"]
