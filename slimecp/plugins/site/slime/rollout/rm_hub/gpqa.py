from slimecp.graders.gpqa import grade as compute_gpqa_reward

__all__ = ["compute_gpqa_reward"]
