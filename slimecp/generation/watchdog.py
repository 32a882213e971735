"""Watches the engines during generation, so that a dead one ends the wait instead of feeding retries."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from slimecp.errors import JobError
from slimecp.generation import http
from slimecp.system import event_loop

POLL_SECONDS = 1.0


class Engines(Protocol):
    """What rollouts need of `slimecp.engine.EngineFleet`. They also read its `window` and `weight_version`, if any."""

    @property
    def router_ip(self) -> str: ...
    @property
    def router_port(self) -> int: ...
    @property
    def engine_count(self) -> int: ...
    def abort_all(self) -> None: ...
    def check_alive(self) -> None: ...


class Watchdog:
    """Polls from now until `stop`."""

    def __init__(self, engines: Engines) -> None:
        self._engines = engines
        self._failure: Exception | None = None
        self._stopped, self._checking = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="engine-watchdog", daemon=True)
        http.policy.engines_recovering = self._checking.is_set
        self._thread.start()

    @contextmanager
    def guarding(self, is_closing: Callable[[], bool]) -> Iterator[None]:
        """Raises the engines' error in place of the cancellation that it caused."""
        self._raise_failure()
        try:
            yield
        except JobError:
            if not (self._failure or is_closing()):
                with suppress(JobError):  # the first error is the one to show
                    self._engines.abort_all()
            if not self._failure:
                raise
        self._raise_failure()

    def stop(self) -> None:
        self._stopped.set()

    def finish(self) -> None:
        """Also waits for a restart in progress, which must end before the next weight sync."""
        self.stop()
        self._thread.join()
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _watch(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            if not self._failure:
                self._checking.set()  # the check blocks while it restarts an engine
                try:
                    self._engines.check_alive()
                except Exception as error:
                    self._failure = error
                self._checking.clear()
            if self._failure and not self._stopped.is_set():
                event_loop.cancel_all()


@contextmanager
def watching(engines: Engines | None, is_closing: Callable[[], bool]) -> Iterator[None]:
    """A watchdog for the length of one block."""
    if engines is None:
        yield
        return
    watchdog = Watchdog(engines)
    try:
        with watchdog.guarding(is_closing):
            yield
    finally:
        watchdog.stop()
    watchdog.finish()
