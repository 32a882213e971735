from slimecp.plugins.event_loop import run

__all__ = ["run"]
