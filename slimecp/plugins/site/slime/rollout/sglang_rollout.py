from slimecp.plugins.rollout_function import generate, generate_and_rm, generate_and_rm_group, generate_rollout
from slimecp.plugins.state import GenerateState

__all__ = ["GenerateState", "generate", "generate_and_rm", "generate_and_rm_group", "generate_rollout"]
