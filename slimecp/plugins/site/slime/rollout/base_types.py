from slimecp.plugins.library.sampling import call_rollout_fn
from slimecp.generation.rollout_function import RolloutFnEvalOutput, RolloutFnTrainOutput

__all__ = ["RolloutFnEvalOutput", "RolloutFnTrainOutput", "call_rollout_fn"]
