from slimecp.generation.sft import generate_rollout

__all__ = ["generate_rollout"]
