"""Fleets beside the policy's: one for each frozen model, and one that evaluates exported weights."""

from collections.abc import Sequence
from pathlib import Path

from slimecp.config import Config
from slimecp.engine.fleet import EngineFleet
from slimecp.engine.router.handle import Router
from slimecp.engine.server import Engine, PauseMode
from slimecp.engine.sync.protocol import SyncSource
from slimecp.engine.sync.transport import Receiver, load_from_disk
from slimecp.system.threads import concurrently, for_each


class FrozenFleet(EngineFleet):
    """Its engines keep the weights that they load, on the host while their memory is released."""

    def __init__(self, config: Config, engines: Sequence[Engine], router: Router) -> None:
        super().__init__(config, engines, router, None)
        self.makes_room = config.cluster.offload_rollout

    def wake(self) -> None:
        """Undoes `release_memory`."""
        with self._lock:
            self._restart(self._failures(lambda engine: engine.wake()))
            self._load_weights(self._engines)
            self._probes.clear()
            self._serving = True


class _BesideFrozen(EngineFleet):
    """Whoever generates on these engines may be scored by the frozen ones, so watching these watches those."""

    def __init__(
        self,
        config: Config,
        engines: Sequence[Engine],
        router: Router,
        source: SyncSource | None,
        frozen: Sequence[FrozenFleet],
    ) -> None:
        super().__init__(config, engines, router, source)
        self._frozen = frozen

    @property
    def is_serving(self) -> bool:
        return super().is_serving and all(fleet.is_serving for fleet in self._frozen)

    def check_alive(self) -> None:
        super().check_alive()
        for fleet in self._frozen:
            fleet.check_alive()


class PolicyFleet(_BesideFrozen):
    """The frozen models start, make room for the trainer and end with it."""

    def key_for(self, url: str) -> str | None:
        return super().key_for(url) or next(filter(None, (fleet.key_for(url) for fleet in self._frozen)), None)

    def start(self) -> None:
        concurrently(super().start, *(fleet.start for fleet in self._frozen))

    def stop(self) -> None:
        concurrently(super().stop, *(fleet.stop for fleet in self._frozen))

    def release_memory(self) -> None:
        concurrently(super().release_memory, *(fleet.release_memory for fleet in self._colocated))

    def sync_weights(self, pause: PauseMode = "abort") -> None:
        for_each(self._colocated, FrozenFleet.release_memory)  # the trainer's ranks gather on their GPUs too
        super().sync_weights(pause)
        for_each(self._colocated, FrozenFleet.wake)

    def restart_counts(self) -> dict[str, int]:
        others = [fleet.restart_counts() for fleet in self._frozen]
        return {name: count + sum(each[name] for each in others) for name, count in super().restart_counts().items()}

    @property
    def _colocated(self) -> list[FrozenFleet]:
        return [fleet for fleet in self._frozen if fleet.makes_room]


class EvaluationFleet(_BesideFrozen):
    """It never talks to the trainer, so an engine that restarts gets the same weights, however far training is."""

    def __init__(
        self, config: Config, engines: Sequence[Engine], router: Router, frozen: Sequence[FrozenFleet]
    ) -> None:
        self._export = _Export()
        super().__init__(config, engines, router, SyncSource(self._export, self._export), frozen)

    def load(self, folder: Path, version: int) -> None:
        """The folder must stay for as long as the engines are watched."""
        with self._lock:
            self._export.folder, self.weight_version = folder, version - 1
            self.sync_weights()


class _Export:
    """Stands for both a trainer and its transport."""

    folder = Path()
    rollouts_trained = 0

    def check_alive(self) -> None:
        pass

    def forget_versions(self) -> None:
        pass

    def send(self, receivers: Sequence[Receiver], version: int) -> list[str]:
        load_from_disk(receivers, self.folder, version)
        return []
