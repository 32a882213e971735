from slimecp.generation.rollout_function import RolloutFnEvalOutput, RolloutFnTrainOutput
from slimecp.plugins.library.sampling import call_rollout_fn

__all__ = ["RolloutFnEvalOutput", "RolloutFnTrainOutput", "call_rollout_fn"]
