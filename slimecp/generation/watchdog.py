"""Watches the engines during generation, so that a dead one ends the wait instead of feeding retries."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from slimecp.errors import JobError
from slimecp.generation import event_loop, http

POLL_SECONDS = 1.0


class Engines(Protocol):
    """What rollouts need of `slimecp.engine.EngineFleet`."""

    @property
    def router_ip(self) -> str: ...
    @property
    def router_port(self) -> int: ...
    @property
    def engine_count(self) -> int: ...
    def abort_all(self) -> None: ...
    def check_alive(self) -> None: ...


@contextmanager
def watching(engines: Engines | None, is_closing: Callable[[], bool]) -> Iterator[None]:
    """Raises the engines' error in place of the cancellation that it caused."""
    if engines is None:
        yield
        return
    finished, checking = threading.Event(), threading.Event()
    failures: list[Exception] = []

    def watch() -> None:
        while not finished.wait(POLL_SECONDS):
            if not failures:
                checking.set()  # the check blocks while it restarts an engine
                try:
                    engines.check_alive()
                except Exception as error:
                    failures.append(error)
                checking.clear()
            if failures:
                event_loop.cancel_all()

    thread = threading.Thread(target=watch, name="engine-watchdog", daemon=True)
    http.policy.engines_recovering = checking.is_set
    thread.start()
    try:
        yield
    except JobError:
        if not (failures or is_closing()):
            with suppress(JobError):  # the first error is the one to show
                engines.abort_all()
        if not failures:
            raise
    finally:
        finished.set()
    thread.join()  # a restart in progress must end before the next weight sync
    if failures:
        raise failures[0]
