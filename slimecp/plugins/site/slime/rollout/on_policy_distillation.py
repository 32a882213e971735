from slimecp.generation.distillation import post_process_rewards, reward_func

__all__ = ["post_process_rewards", "reward_func"]
