"""All the engines of a job behind their router: start, weight sync, memory hand-over and recovery."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from slimecp.config import Config
from slimecp.engine.client import EngineDown
from slimecp.engine.load import Load, read_load
from slimecp.engine.router.handle import Router
from slimecp.engine.server import Engine, PauseMode
from slimecp.engine.sync.protocol import SyncSource, WeightSync
from slimecp.errors import JobError
from slimecp.system.threads import for_each, in_background

_PROBE_INTERVAL_SECONDS = 20


class EngineFleet:
    """Thread-safe. `source` is None when there is no trainer and the engines keep the checkpoint's weights."""

    def __init__(self, config: Config, engines: Sequence[Engine], router: Router, source: SyncSource | None) -> None:
        self.router_ip, self.router_port = router.ip, router.port
        self.engine_count = len(engines)
        self.weight_version = 0
        self.rollouts_at: dict[int, int] = {}  # how many the trainer had finished when each version was made
        self._engines = engines
        self._router = router
        self._source = source
        self._sync = WeightSync(config, source.transport) if source else None
        self._lock = threading.RLock()
        self._serving = self._stopped = False
        self._restarts = 0
        self._down: set[Engine] = set()  # ended, and yet to be started again
        self._failure: JobError | None = None
        self._retired: set[Engine] = set()  # out of the router until they run again with the trainer's weights
        self._probes: dict[Engine, tuple[float, Future[object]]] = {}

    @property
    def window(self) -> int | None:
        """The most tokens, input and output, that every engine takes in a request."""
        return min(filter(None, for_each(self._engines, lambda engine: engine.client.window())), default=None)

    @property
    def is_serving(self) -> bool:
        """False while a sync or a restart keeps an engine from its requests."""
        return self._serving and not self._retired

    def key_for(self, url: str) -> str | None:
        """The key that a request needs, if it goes to one of these engines or to their router."""
        for server in (self._router.endpoint, *(engine.client for engine in self._engines)):
            if url.startswith(f"{server.url}/"):
                return server.key_for(url.removeprefix(server.url))
        return None

    def loads(self) -> dict[str, Load]:
        """By engine, of those that say. It does not wait for a sync or a restart."""
        clients = [engine.client for engine in self._engines if engine not in self._retired]
        return {each.name: load for each, load in zip(clients, for_each(clients, read_load), strict=True) if load}

    def start(self) -> None:
        def start(engine: Engine) -> None:
            engine.start()
            self._router.add(engine.client)

        for_each(self._engines, start)
        self._serving = True

    def stop(self) -> None:
        """It does not wait for a recovery in progress, which then fails."""
        self._serving, self._stopped = False, True
        self._router.stop()
        for_each(self._engines, lambda engine: engine.stop())

    def abort_all(self) -> None:
        """Ends every request, which returns what it has so far, and waits until all engines are idle."""
        with self._lock:
            if self._serving:
                self._recover(self._failures(lambda engine: engine.drain()))

    def check_alive(self) -> None:
        """Returns at once while all is well. Blocks to restart a dead or stuck engine, or raises `JobError`."""
        if self._failure:
            raise self._failure
        if not self._lock.acquire(blocking=False):
            return  # whoever holds the lock is talking to the engines, and will notice
        try:
            if self._serving:
                self._router.keep_alive()
                if self._source:
                    self._source.trainer.check_alive()  # else a dead rank would go unnoticed until the rollout ends
                self._recover(self._failures(self._check))
        except JobError as error:
            self._failure = error
            raise
        finally:
            self._lock.release()

    def release_memory(self) -> None:
        """Frees the engines' GPU memory. They serve again after the next `sync_weights`."""
        with self._lock:
            self._serving = False
            self._retire(self._failures(lambda engine: engine.release_memory()))  # which frees memory just as well

    def forget_trainer(self) -> None:
        """Its ranks have ended, perhaps in mid-sync. Nothing is served until new ones `sync_weights`."""
        with self._lock:
            self._serving, self._failure = False, None
            self._retire(self._failures(lambda engine: engine.discard_requests()))
            self.rollouts_at.clear()
            if self._source:
                self._source.transport.forget_versions()

    def restart_counts(self) -> dict[str, int]:
        return {"engine": self._restarts, "router": self._router.restarts}

    def sync_weights(self, pause: PauseMode = "abort") -> None:
        """`pause` says what becomes of running requests; see `Engine.pause`."""

        def check_and_pause(engine: Engine) -> None:
            engine.check_process()
            engine.pause(pause)

        with self._lock:
            self._serving = False
            self._next_version()
            self._restart(self._failures(check_and_pause))
            self._load_weights(self._engines)
            self._router.keep_alive()
            self._probes.clear()
            self._serving = True

    def _check(self, engine: Engine) -> None:
        engine.check_process()
        sent, reply = self._probes.get(engine, (0.0, None))
        if reply and not reply.done():
            return
        if reply:
            reply.result()
        if time.monotonic() - sent > _PROBE_INTERVAL_SECONDS:
            self._probes[engine] = time.monotonic(), in_background(engine.probe)

    def _failures(self, call: Callable[[Engine], object], down: bool = False) -> dict[Engine, EngineDown]:
        """Calls the engines that run, or those that are `down`."""
        failures = {}

        def attempt(engine: Engine) -> None:
            try:
                call(engine)
            except EngineDown as error:
                failures[engine] = error

        for_each((engine for engine in self._engines if (engine in self._down) == down), attempt)
        return failures

    def _recover(self, failures: dict[Engine, EngineDown]) -> None:
        if not failures:
            return
        self._restart(failures)
        # The weights that the other engines serve are gone if training has moved on, as it does when asynchronous.
        if self._source and self._source.trainer.rollouts_trained != self.rollouts_at.get(self.weight_version, 0):
            self._next_version()
        self._load_weights(list(failures))

    def _next_version(self) -> None:
        self.weight_version += 1
        self.rollouts_at[self.weight_version] = self._source.trainer.rollouts_trained if self._source else 0

    def _restart(self, failures: dict[Engine, EngineDown]) -> None:
        """Also starts the engines that were retired earlier."""
        self._retire(failures)
        while self._down:  # each engine's limit on restarts ends this loop
            failures = self._failures(lambda engine: engine.start(), down=True)
            self._down.clear()
            self._retire(failures)

    def _retire(self, failures: dict[Engine, EngineDown]) -> None:
        def retire(engine: Engine) -> None:
            engine.retire(failures[engine])
            self._probes.pop(engine, None)
            self._router.remove(engine.client.url)

        if self._stopped:
            raise JobError("the engines were stopped")
        for_each(failures, retire)
        self._down.update(failures)
        self._retired.update(failures)
        self._restarts += len(failures)

    def _load_weights(self, engines: Sequence[Engine]) -> None:
        while self._sync:
            try:
                self._sync.update(engines, self.weight_version)
                break
            except EngineDown as cause:
                # The others may be stuck in the broken broadcast. Each engine's limit on restarts ends this loop.
                self._restart(dict.fromkeys(engines, cause))
        for_each(self._retired, lambda engine: self._router.add(engine.client))
        self._retired.clear()
