from slimecp.plugins.library.sampling import apply_rollout_sample_hooks

__all__ = ["apply_rollout_sample_hooks"]
