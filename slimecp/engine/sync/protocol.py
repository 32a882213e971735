"""The weight-sync protocol: every step that the driver takes, in order.

1. The engines pause, and get back the memory of their weights but not that of their caches.
2. A transport carries the tensors. Its other end, on the trainer's ranks, is `sender`.
3. The job's first sync is proven complete, and so is the first one after the weights' memory was released.
4. The engines get their caches back, empty them and go on. None does so before all have every tensor.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from slimecp.config import Config
from slimecp.config.fp8 import has_fp8_weights
from slimecp.engine.server import Engine
from slimecp.engine.sync.proof import Checksums, check_fp8, check_kept, check_names, prove_complete
from slimecp.engine.sync.transport import DiskTransport, Receiver, StreamTransport, Transport
from slimecp.errors import JobError
from slimecp.system.threads import for_each

logger = logging.getLogger(__name__)

_VERSION_OF_ROLLOUT_2 = 3


class TrainerStatus(Protocol):
    rollouts_trained: int

    def check_alive(self) -> None: ...


class SendingTrainer(TrainerStatus, Protocol):
    """All that a sync asks of the trainer's ranks."""

    def send_weights(self, receivers: Sequence[Receiver], version: int) -> list[str]: ...

    def save_hf(self, folder: str, exact: bool = False) -> None: ...


@dataclass(frozen=True)
class SyncSource:
    trainer: TrainerStatus
    transport: Transport

    @classmethod
    def of(cls, config: Config, trainer: SendingTrainer) -> "SyncSource":
        cluster = config.cluster
        if cluster.update_weight_transport == "disk" and (folder := cluster.update_weight_disk_dir):
            keep = cluster.update_weight_disk_keep_files
            return cls(trainer, DiskTransport(Path(folder), lambda path: trainer.save_hf(str(path), exact=True), keep))
        return cls(trainer, StreamTransport(trainer.send_weights, config.architecture))


class WeightSync:
    def __init__(self, config: Config, transport: Transport) -> None:
        self._config, self._transport = config, transport
        self._first_checksums: dict[Engine, Checksums] = {}
        self._proven_after_release = False
        self._crash_is_due = config.no_effect.use_fault_tolerance

    def update(self, engines: Sequence[Engine], version: int) -> None:
        """After a failure the engines stay paused, and the update can be repeated."""
        after_release = any(engine.weights_released for engine in engines)
        for_each(engines, lambda engine: engine.prepare_for_weights())
        receivers = [Receiver(engine.client, engine.gpu_count, engine.first_gpu) for engine in engines]
        if not self._first_checksums or (after_release and not self._proven_after_release):
            self._send_with_proof(engines, receivers, version)
            self._proven_after_release |= after_release
            again = " again after releasing their memory" if after_release else ""
            logger.info("The engines have the trainer's weights%s, complete by checksum", again)
        else:
            self._transport.send(receivers, version)
        for_each(engines, lambda engine: engine.resume())
        if self._config.self_checks.ci_test:
            self._check(engines, version)

    def _send_with_proof(self, engines: Sequence[Engine], receivers: Sequence[Receiver], version: int) -> None:
        clients, model, folder = (
            [engine.client for engine in engines],
            self._config.architecture,
            self._config.model_dir,
        )
        proven = prove_complete(clients, model, lambda: check_names(self._transport.send(receivers, version), folder))
        for engine, checksums in zip(engines, proven, strict=True):
            if has_fp8_weights(self._config):
                check_fp8(engine.client, model, checksums)
            check_kept(engine.client, model, self._first_checksums.setdefault(engine, checksums), checksums)

    def _check(self, engines: Sequence[Engine], version: int) -> None:
        for engine in engines:
            if (served := engine.client.call("GET", "/model_info").get("weight_version")) != str(version):
                raise JobError(f"--ci-test failed: {engine.client} serves weight version {served}, not {version}")
        if self._crash_is_due and version >= _VERSION_OF_ROLLOUT_2:
            self._crash_is_due = False
            engines[0].crash()


def send_deadline(config: Config) -> float:
    """Seconds in which the trainer's ranks must have sent everything. NCCL's first use of a group has no deadline."""
    return config.engine.engine_timeout_secs + 60 * config.cluster.distributed_timeout_minutes
