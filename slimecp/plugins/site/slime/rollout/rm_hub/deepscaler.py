from slimecp.plugins.library.graders import get_deepscaler_rule_based_reward

__all__ = ["get_deepscaler_rule_based_reward"]
