"""The released names of `slimecp.generation.event_loop`."""

from slimecp.generation.event_loop import cancel_all, run, shut_down

__all__ = ["cancel_all", "run", "shut_down"]
