"""Names the plugin call that hangs, or that blocks the event loop, and enforces --sample-timeout-secs.

The watching is done by a thread, since a blocked loop runs no timer.
"""

import asyncio
import contextvars
import ctypes
import logging
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from slimecp.errors import JobError
from slimecp.hooks.stacks import task_stack, thread_stack
from slimecp.sample import Sample, SampleError, name_sample
from slimecp.system import event_loop

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
SLOW_SECONDS = 30.0  # the first warning; later ones need twice the longest time seen, so long tasks stay quiet
BLOCKED_SECONDS = 10.0
STUCK_SECONDS = 30.0  # after its timeout, for a call that blocks the loop to let go of it


class _Interrupted(Exception):
    def __str__(self) -> str:
        return "it blocked the event loop for longer than --sample-timeout-secs"


@dataclass(eq=False)
class _Call:
    culprit: str
    sample: Sample
    quiet: bool
    ended: asyncio.Future[str | None]  # with the problem, if time ran out
    task: asyncio.Task[Any] = field(init=False)
    seconds: float = 0.0  # without the time in which another call blocked the loop
    overdue: str | None = None

    def end(self, _: object = None) -> None:
        if not self.ended.done():
            self.ended.set_result(self.overdue)


@dataclass
class _Loop:
    loop: asyncio.AbstractEventLoop
    thread: int
    calls: set[_Call] = field(default_factory=set)
    answered: bool = True
    blocked_seconds: float = 0.0


# Weak, because connections and timers keep the context in which they were made, and a call holds its sample.
_running: contextvars.ContextVar[weakref.ref[_Call] | None] = contextvars.ContextVar("running_call", default=None)


class StallWatch:
    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._loops: dict[asyncio.AbstractEventLoop, _Loop] = {}  # a rollout function may run its own
        self._watching = False
        self._longest: dict[str, float] = defaultdict(float)
        self._longest_block = 0.0

    async def run(self, work: Coroutine[Any, Any, Any], culprit: str, sample: Sample, quiet: bool = False) -> Any:
        """The work gets a task of its own, so that it cannot hold up its group by ignoring a cancellation."""
        loop, caller = asyncio.get_running_loop(), asyncio.current_task()
        assert caller
        call = _Call(culprit, sample, quiet, loop.create_future())
        outer = _running.get()
        _running.set(weakref.ref(call))
        call.task = loop.create_task(work, context=caller.get_context())
        call.task.add_done_callback(call.end)
        self._add(loop, call)
        try:
            problem = await call.ended
        finally:
            self._remove(loop, call)
            _running.set(outer)
            if not call.task.cancel() and not call.task.cancelled():
                call.task.exception()  # or asyncio would log it as well
        if problem:
            raise SampleError(culprit, sample, problem)
        if call.task.cancelled():
            raise SampleError(culprit, sample, "it was cancelled, or awaited a task that was")
        self._longest[culprit] = max(self._longest[culprit], call.seconds)
        return call.task.result()

    def _add(self, loop: asyncio.AbstractEventLoop, call: _Call) -> None:
        with self._lock:
            self._loops.setdefault(loop, _Loop(loop, threading.get_ident())).calls.add(call)
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="stall-watch", daemon=True).start()

    def _remove(self, loop: asyncio.AbstractEventLoop, call: _Call) -> None:
        with self._lock:
            self._loops[loop].calls.remove(call)
            if not self._loops[loop].calls:
                del self._loops[loop]

    def _watch(self) -> None:
        while True:
            started = time.monotonic()
            time.sleep(TICK_SECONDS)
            with self._lock:
                watched = [(each, list(each.calls)) for each in self._loops.values() if not each.loop.is_closed()]
                self._watching = bool(watched)
            if not watched:
                return
            seconds = min(time.monotonic() - started, 4 * TICK_SECONDS)  # a pause of the whole process is no call's
            while watched:  # emptied, so that no sample is kept alive until the next tick
                self._check(*watched.pop(), seconds)

    def _check(self, loop: _Loop, calls: list[_Call], seconds: float) -> None:
        with suppress(RuntimeError):  # the loop has closed meanwhile
            if loop.answered:
                self._check_waiting(loop, calls, seconds)
            else:
                self._check_blocked(loop, seconds)

    def _check_waiting(self, loop: _Loop, calls: list[_Call], seconds: float) -> None:
        loop.answered, loop.blocked_seconds = False, 0.0
        loop.loop.call_soon_threadsafe(setattr, loop, "answered", True)
        for call in sorted(calls, key=lambda call: -call.seconds):
            call.seconds += seconds
            if self._timeout and call.seconds > self._timeout:
                call.overdue = call.overdue or self._timed_out("waiting", task_stack(call.task))
                loop.loop.call_soon_threadsafe(call.end)
            elif not call.quiet and call.seconds > max(SLOW_SECONDS, 2 * self._longest[call.culprit]):
                self._longest[call.culprit] = call.seconds
                hint = "" if self._timeout else " (--sample-timeout-secs sets a limit)"
                about = call.culprit, call.seconds, name_sample(call.sample), hint, task_stack(call.task)
                logger.warning("%s has spent %.0f s on %s%s. It is waiting%s", *about)

    def _check_blocked(self, loop: _Loop, seconds: float) -> None:
        loop.blocked_seconds += seconds
        call = _blocker(loop)
        if loop.blocked_seconds > max(BLOCKED_SECONDS, 2 * self._longest_block):
            self._longest_block = loop.blocked_seconds
            logger.warning(
                "%s has blocked the event loop for %.0f s, so no other sample moves. Await instead, or use "
                "asyncio.to_thread. It is running%s",
                f"{call.culprit}, on {name_sample(call.sample)}," if call else "A hook",
                *(loop.blocked_seconds, thread_stack(loop.thread)),
            )
        if call is None:
            return
        call.seconds += seconds
        if not self._timeout or call.seconds <= self._timeout:
            return
        if not call.overdue:
            call.overdue = self._timed_out("blocking the event loop", thread_stack(loop.thread))
        elif loop.blocked_seconds > self._timeout + STUCK_SECONDS:
            problem = f"{call.overdue}\nThat call cannot be interrupted; move it to asyncio.to_thread"
            event_loop.give_up(loop.loop, JobError(str(SampleError(call.culprit, call.sample, problem))))
        elif loop.blocked_seconds > self._timeout and _blocker(loop) is call:
            # Nothing plainer stops one call and spares the others: cancelling acts only at an `await`, signals reach
            # only the main thread, and slime's plugins count on sharing one loop, so none can have a thread to itself.
            # It is raised at the thread's next line of Python. One long call into C, such as time.sleep, has none.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(loop.thread), ctypes.py_object(_Interrupted))

    def _timed_out(self, doing: str, stack: str) -> str:
        return f"it exceeded --sample-timeout-secs {self._timeout:g}, {doing}{stack}"


def _blocker(loop: _Loop) -> _Call | None:
    """Tasks that a plugin starts inherit its context, so they count as that call."""
    task = asyncio.current_task(loop.loop)
    reference = task.get_context().get(_running) if task else None
    return reference() if reference else None
