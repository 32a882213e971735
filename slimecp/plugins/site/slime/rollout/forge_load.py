from slimecp.plugins.library.debug_rollouts import replay_forged as generate_rollout

__all__ = ["generate_rollout"]
