from slimecp.graders.ifbench import compute_ifbench_reward

__all__ = ["compute_ifbench_reward"]
