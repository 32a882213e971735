"""The long-lived event loop that all asynchronous hooks share, on a thread of its own."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any

from slimecp.errors import Cancelled, JobError

_SHUTDOWN_SECONDS = 5.0


class AsyncLoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.awaited: set[concurrent.futures.Future[Any]] = set()
        self.failure: JobError | None = None
        self.thread = threading.Thread(target=self._serve, name="rollout-loop", daemon=True)
        self.thread.start()

    def run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return run(coroutine)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:  # cancels the remaining tasks on leaving
            runner.get_loop().run_forever()


_lock = threading.RLock()
_current: AsyncLoopThread | None = None


def get_async_loop() -> AsyncLoopThread:
    global _current
    with _lock:
        _current = _current or AsyncLoopThread()
        return _current


def run[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Runs a coroutine on the shared loop, and blocks until it ends."""
    with _lock:
        current = get_async_loop()
        if threading.current_thread() is current.thread:
            coroutine.close()
            raise RuntimeError("run() would wait for its own event loop; inside an async function use await")
        future = asyncio.run_coroutine_threadsafe(coroutine, current.loop)
        current.awaited.add(future)
    try:
        return future.result()
    except concurrent.futures.CancelledError:
        raise current.failure or Cancelled("the rollout was cancelled") from None
    finally:
        future.cancel()  # after Ctrl-C
        current.awaited.discard(future)


async def gather_or_cancel[Result](coroutines: Iterable[Awaitable[Result]]) -> list[Result]:
    """Like asyncio.gather, but the first error cancels the others, so that no request is left running."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def cancel_all() -> None:
    """Releases every caller of `run` at once, even while a plugin blocks the loop."""
    with _lock:
        for future in _current.awaited.copy() if _current else ():
            future.cancel()


def give_up(loop: asyncio.AbstractEventLoop, failure: JobError) -> None:
    """Raises `failure` in everyone who waits for a loop that is blocked for good."""
    if (current := _current) and current.loop is loop:
        current.failure = failure
        cancel_all()


def shut_down() -> None:
    global _current
    cancel_all()
    with _lock:
        current, _current = _current, None
    if current:
        current.loop.call_soon_threadsafe(current.loop.stop)
        current.thread.join(_SHUTDOWN_SECONDS)
