from slimecp.generation.event_loop import run

__all__ = ["run"]
