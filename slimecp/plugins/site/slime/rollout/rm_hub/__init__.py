from slimecp.generation.samples.rewards import async_rm, batched_async_rm, remote_rm
from slimecp.graders.dapo import compute_score as compute_score_dapo
from slimecp.graders.f1 import f1_precision_recall as f1_score
from slimecp.graders.gpqa import grade as compute_gpqa_reward
from slimecp.graders.math.answers import grade_boxed as grade_answer_verl
from slimecp.graders.math.answers import last_boxed as extract_boxed_answer
from slimecp.plugins.library.graders import get_deepscaler_rule_based_reward

__all__ = [
    "async_rm",
    "batched_async_rm",
    "compute_gpqa_reward",
    "compute_score_dapo",
    "extract_boxed_answer",
    "f1_score",
    "get_deepscaler_rule_based_reward",
    "grade_answer_verl",
    "remote_rm",
]
