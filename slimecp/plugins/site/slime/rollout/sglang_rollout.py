from slimecp.generation.rollout_function import (
    generate,
    generate_and_rm,
    generate_and_rm_group,
    generate_rollout,
    generate_rollout_async,
)
from slimecp.generation.state import GenerateState
from slimecp.plugins.library.sampling import abort, eval_rollout, eval_rollout_single_dataset, get_model_url

__all__ = [
    "GenerateState",
    "abort",
    "eval_rollout",
    "eval_rollout_single_dataset",
    "generate",
    "generate_and_rm",
    "generate_and_rm_group",
    "generate_rollout",
    "generate_rollout_async",
    "get_model_url",
]
