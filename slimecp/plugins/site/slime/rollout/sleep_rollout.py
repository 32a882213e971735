from slimecp.plugins.library.debug_rollouts import sleep

__all__ = ["sleep"]
