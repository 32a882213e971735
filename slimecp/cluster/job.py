"""A running job: its engines, its trainer, and the turns they take."""

import contextlib
import logging
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from slimecp.cluster.critic import Critic
from slimecp.cluster.placement import Placement, bundle_sizes, place
from slimecp.cluster.session import ray_session
from slimecp.cluster.trainer_group import TrainerGroup
from slimecp.config import Config
from slimecp.engine import EngineFleet, plugin_attributes
from slimecp.engine.router.handle import Router
from slimecp.engine.server import Engine, ExternalEngine, ManagedEngine, PauseMode
from slimecp.engine.sync.protocol import SyncSource
from slimecp.errors import TrainerLost
from slimecp.system.threads import concurrently

logger = logging.getLogger(__name__)

_MOST_FRUITLESS_RESTARTS = 10  # a trainer that takes long to fail in the same place would never reach the hourly limit


@dataclass(frozen=True)
class Job:
    config: Config
    engines: EngineFleet | None  # None under --debug-train-only
    trainer: TrainerGroup | None  # None under --debug-rollout-only

    @property
    def critic(self) -> Critic | None:
        return Critic(self.trainer) if self.trainer and self.config.algorithm.use_critic else None

    def sync_weights(self, pause: PauseMode = "abort") -> None:
        """Gives the engines the trainer's weights under a new version, and back any memory they released."""
        if self.engines and self.trainer:
            self.engines.sync_weights(pause)

    @contextlib.contextmanager
    def training_turn(self) -> Iterator[None]:
        """Hands shared GPUs to the trainer. Engines that gave up their memory serve again after `sync_weights`."""
        cluster = self.config.cluster
        if self.engines and cluster.offload_rollout:
            self.engines.release_memory()
        if self.trainer and cluster.offload_train:
            self.trainer.onload()
        yield
        if self.trainer and cluster.offload_train:
            self.trainer.offload()

    def end_lost_trainer(self) -> None:
        """Ends what is left of its ranks. Raises the loss if --max-trainer-restarts allows no new ones."""
        assert self.trainer and self.trainer.lost
        cause, limit, fruitless = self.trainer.lost, self.trainer.restarts, self.trainer.fruitless_restarts
        if fruitless >= max(_MOST_FRUITLESS_RESTARTS, limit.per_hour):
            raise TrainerLost(f"{cause}\nIt is not restarted: {fruitless} restarts in a row got no further") from None
        if not limit.take():
            reason = f"--max-trainer-restarts {limit.per_hour} allows no more within an hour"
            raise TrainerLost(f"{cause}\nIt is not restarted: {reason}") from None
        logger.warning("Restarting the trainer (at most %d times an hour), because %s", limit.per_hour, cause)
        self.trainer.stop()

    def replace_trainer(self, config: Config) -> None:
        """Starts new ranks, which load what `config` names. The engines serve again after `sync_weights`."""
        assert self.trainer
        if self.engines:
            self.engines.forget_trainer()
            if config.cluster.offload_rollout:
                self.engines.release_memory()
        self.trainer.replace_ranks(config)
        _trainer_start(self, config)()

    def restart_counts(self) -> dict[str, int]:
        """Since the launch, by what was restarted."""
        counts = {"trainer": self.trainer.restarts.total} if self.trainer else {}
        return counts | (self.engines.restart_counts() if self.engines else {})


@contextlib.contextmanager
def start_job(config: Config) -> Iterator[Job]:
    """Starts the job's workers, and ends them all on the way out."""
    # Both raise UsageError for bad flags, before anything has started.
    bundle_sizes(config)
    if not config.debug.debug_train_only:
        plugin_attributes(config)
    with contextlib.ExitStack() as stack:
        private = stack.enter_context(ray_session())
        placement = stack.enter_context(place(config, private))
        trainer = engines = None
        if placement.trainer:
            trainer = TrainerGroup(config, placement)
            stack.callback(trainer.stop)
        if not config.debug.debug_train_only:
            engines = _engine_fleet(config, placement, trainer)
            stack.callback(engines.stop)
        job = Job(config, engines, trainer)
        _start_workers(job)
        yield job


def _engine_fleet(config: Config, placement: Placement, trainer: TrainerGroup | None) -> EngineFleet:
    save = config.checkpoint.save
    logs = Path(save, "logs") if save else Path(tempfile.gettempdir(), f"slimecp-logs-{secrets.token_hex(4)}")
    logger.info("Engine logs are in %s", logs)
    key = None if placement.on_one_node else secrets.token_urlsafe(32)
    engines: list[Engine] = [
        *(ManagedEngine(index, config, nodes, logs, key) for index, nodes in enumerate(placement.engines)),
        *(ExternalEngine(i, config, url) for i, url in enumerate(config.cluster.rollout_external_engine_addrs or ())),
    ]
    source = SyncSource.of(config, trainer) if trainer else None
    return EngineFleet(config, engines, Router(config, logs), source)


def _start_workers(job: Job) -> None:
    config = job.config
    steps = [_trainer_start(job, config)] if job.trainer else []
    if job.engines:
        steps.append(_announced(_counted(job.engines.engine_count, "engine"), job.engines.start))
    if config.cluster.colocate and config.device == "cuda":
        # An engine sizes its caches by the memory it finds free, so the trainer must have settled first.
        for step in steps:
            step()
    else:
        concurrently(*steps)


def _trainer_start(job: Job, config: Config) -> Callable[[], None]:
    def start() -> None:
        assert job.trainer
        while True:
            with contextlib.suppress(TrainerLost):
                job.trainer.start()
                if config.cluster.offload_train:
                    job.trainer.offload()
                return
            job.end_lost_trainer()
            job.trainer.replace_ranks(config)

    return _announced(_counted(config.world_size, "trainer rank"), start)


def _announced(what: str, start: Callable[[], None]) -> Callable[[], None]:
    def step() -> None:
        logger.info("Starting %s", what)
        began = time.monotonic()
        start()
        logger.info("Started %s in %.0f s", what, time.monotonic() - began)

    return step


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
