from slimecp.plugins.sft import generate_rollout

__all__ = ["generate_rollout"]
