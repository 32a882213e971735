from slimecp.system.event_loop import AsyncLoopThread, get_async_loop, run

__all__ = ["AsyncLoopThread", "get_async_loop", "run"]
