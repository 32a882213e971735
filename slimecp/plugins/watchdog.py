"""The released names of `slimecp.generation.watchdog`."""

from slimecp.generation.watchdog import POLL_SECONDS, Engines, watching

__all__ = ["POLL_SECONDS", "Engines", "watching"]
