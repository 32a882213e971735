from slimecp.plugins.rewards import async_rm, batched_async_rm
from slimecp.plugins.rewards.math_answers import grade_boxed as grade_answer_verl

__all__ = ["async_rm", "batched_async_rm", "grade_answer_verl"]
