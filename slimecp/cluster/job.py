"""A running job: its engines, its trainer, and the turns they take."""

import contextlib
import logging
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slimecp.cluster.critic import Critic
from slimecp.cluster.placement import Placement, bundle_sizes, place
from slimecp.cluster.session import ray_session
from slimecp.cluster.trainer_group import TrainerGroup
from slimecp.config import Config
from slimecp.config.engine_groups import engine_groups
from slimecp.engine import EngineFleet, plugin_attributes
from slimecp.engine.other_fleets import EvaluationFleet, FrozenFleet, PolicyFleet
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
    evaluators: EvaluationFleet | None = None  # under --eval-num-gpus
    model_routers: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # by the names in --sglang-config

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
        for fleet in filter(None, (self.engines, self.evaluators)):
            counts |= {name: counts.get(name, 0) + count for name, count in fleet.restart_counts().items()}
        return counts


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
        trainer = None
        if placement.trainer:
            trainer = TrainerGroup(config, placement)
            stack.callback(trainer.stop)
        job = Job(config, None, trainer)
        if not config.debug.debug_train_only:
            job = with_engines(job, placement, stack)
        _start_workers(job)
        yield job


def with_engines(job: Job, placement: Placement, stack: contextlib.ExitStack) -> Job:
    """The engines are yet to be started, and `stack` ends them."""
    config, save = job.config, job.config.checkpoint.save
    logs = Path(save, "logs") if save else Path(tempfile.gettempdir(), f"slimecp-logs-{secrets.token_hex(4)}")
    logger.info("Engine logs are in %s", logs)
    key = None if placement.on_one_node else secrets.token_urlsafe(32)
    external = [
        ExternalEngine(i, config, url) for i, url in enumerate(config.cluster.rollout_external_engine_addrs or ())
    ]
    parts: dict[tuple[str, str], tuple[Config, list[Engine]]] = {("policy", ""): (config, [*external])}
    for index, each in enumerate(placement.engines, len(external)):
        _, engines = parts.setdefault((each.config.fleets.role, each.config.fleets.name), (each.config, []))
        engines.append(ManagedEngine(index, each.config, each.nodes, logs, key, each.first_gpu))

    def of(role: str, name: str) -> tuple[Config, list[Engine], Router]:
        router = Router(parts[role, name][0], logs)
        stack.callback(router.stop)
        return *parts[role, name], router

    frozen = {name: FrozenFleet(*of("frozen", name)) for name in config.fleets.frozen}
    source = SyncSource.of(config, job.trainer) if job.trainer else None
    policy, evaluators = PolicyFleet(*of("policy", ""), source, [*frozen.values()]), None
    stack.callback(policy.stop)
    if ("evaluation", "evaluation") in parts:
        evaluators = EvaluationFleet(*of("evaluation", "evaluation"), [*frozen.values()])
        stack.callback(evaluators.stop)
    fleets: list[EngineFleet] = [policy, *frozen.values()]
    routers = {
        model.name: (at.router_ip, at.router_port) for model, at in zip(config.fleets.models, fleets, strict=False)
    }
    return Job(config, policy, job.trainer, evaluators, routers)


def _start_workers(job: Job) -> None:
    config = job.config
    steps = [_trainer_start(job, config)] if job.trainer else []
    if job.engines:
        starts = [fleet.start for fleet in (job.engines, job.evaluators) if fleet]
        others = sum(each.cluster.engine_count for each in engine_groups(config) if each.fleets.role != "policy")
        steps.append(_announced(_counted(job.engines.engine_count + others, "engine"), lambda: concurrently(*starts)))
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


def _announced(what: str, start: Callable[[], object]) -> Callable[[], None]:
    def step() -> None:
        logger.info("Starting %s", what)
        began = time.monotonic()
        start()
        logger.info("Started %s in %.0f s", what, time.monotonic() - began)

    return step


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
