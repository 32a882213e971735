"""Watches the engines during generation, so that a dead one ends the wait instead of feeding retries."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Protocol

from slimecp.engine.load import Load
from slimecp.errors import JobError
from slimecp.system import event_loop

POLL_SECONDS = 1.0


class Engines(Protocol):
    """What rollouts need of `slimecp.engine.EngineFleet`."""

    @property
    def router_ip(self) -> str: ...
    @property
    def router_port(self) -> int: ...
    @property
    def engine_count(self) -> int: ...
    @property
    def window(self) -> int | None: ...
    @property
    def weight_version(self) -> int | None: ...
    @property
    def is_serving(self) -> bool: ...
    def key_for(self, url: str) -> str | None: ...
    def loads(self) -> Mapping[str, Load]: ...
    def abort_all(self) -> None: ...
    def check_alive(self) -> None: ...


class Watchdog:
    def __init__(self, engines: Engines) -> None:
        self._engines = engines
        self._polling: _Polling | None = None

    def is_recovering(self) -> bool:
        return (polling := self._polling) is not None and (polling.is_checking or not self._engines.is_serving)

    @contextmanager
    def watching(self, is_stopping: Callable[[], bool], goes_on: Callable[[], bool]) -> Iterator[None]:
        """Raises the engines' error in place of the cancellation that it caused.

        If generation `goes_on` after the block, so does the watching, until the next block or `stop`.
        """
        polling = self._polling = self._polling or _Polling(self._engines)
        try:
            polling.raise_failure()
            try:
                yield
            except JobError:
                if not (polling.failure or is_stopping()):
                    with suppress(JobError):  # the first error is the one to show
                        self._engines.abort_all()
                if not polling.failure:
                    raise
            polling.raise_failure()
        except BaseException:
            self.stop()
            raise
        if not goes_on():
            self.stop()
            polling.thread.join()  # a restart in progress must end before the next weight sync
            polling.raise_failure()

    def stop(self) -> None:
        polling, self._polling = self._polling, None
        if polling:
            polling.stopped.set()


class _Polling:
    def __init__(self, engines: Engines) -> None:
        self.failure: Exception | None = None
        self.is_checking = False  # the check blocks while it restarts an engine
        self.stopped = threading.Event()
        self.thread = threading.Thread(target=self._poll, args=(engines,), name="engine-watchdog", daemon=True)
        self.thread.start()

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    def _poll(self, engines: Engines) -> None:
        while not self.stopped.wait(POLL_SECONDS):
            if not self.failure:
                self.is_checking = True
                try:
                    engines.check_alive()
                except Exception as error:
                    self.failure = error
                self.is_checking = False
            if self.failure and not self.stopped.is_set():
                event_loop.cancel_all()
