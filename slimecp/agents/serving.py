"""Serves an adapter's app from a thread of its own, so that a slow plugin cannot hold up the agents."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.web_log import AccessLogger

_SLOW_SECONDS = 120.0
_STOP_SECONDS = 10.0


class FilteredAccessLogger(AccessLogger):
    """Logs only what failed or was slow."""

    def log(self, request: web.BaseRequest, response: web.StreamResponse, time: float) -> None:
        if request.method != "HEAD" and (response.status >= 300 or time > _SLOW_SECONDS):
            super().log(request, response, time)


@dataclass(frozen=True)
class AppHandle:
    host: str
    port: int
    thread: threading.Thread
    _ask_to_stop: Callable[[], Any]

    def stop(self) -> None:
        if self.thread.is_alive():
            self._ask_to_stop()
            self.thread.join(_STOP_SECONDS)


def run_app_in_thread(
    app: web.Application,
    *,
    host: str = "0.0.0.0",
    port: int = 0,
    thread_name: str = "agent-adapter",
    start_timeout_sec: float = 15,
    runner_kwargs: Mapping[str, Any] | None = None,
) -> AppHandle:
    """The default host is slime's, for sandboxes on other machines. A session's id is its only key."""
    started = concurrent.futures.Future[AppHandle]()
    # Cancelling the handler of a client that went away is what aborts its request.
    options: dict[str, Any] = {"handler_cancellation": True, "access_log_class": FilteredAccessLogger}
    options |= {"shutdown_timeout": 1.0, **(runner_kwargs or {})}

    async def serve() -> None:
        runner, stopping, loop = (web.AppRunner(app, **options), asyncio.Event(), asyncio.get_running_loop())
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
            started.set_result(
                AppHandle(host, runner.addresses[0][1], thread, lambda: loop.call_soon_threadsafe(stopping.set))
            )
            await stopping.wait()
        finally:
            await runner.cleanup()

    def run() -> None:
        try:
            asyncio.run(serve())
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=run, name=thread_name, daemon=True)
    thread.start()
    return started.result(start_timeout_sec)
