from slimecp.plugins.rewards.dapo import compute_score

__all__ = ["compute_score"]
