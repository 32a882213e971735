from slimecp.plugins.rewards.ifbench import compute_ifbench_reward

__all__ = ["compute_ifbench_reward"]
