from slimecp.generation.rollout_function import generate_rollout_fully_async

__all__ = ["generate_rollout_fully_async"]
