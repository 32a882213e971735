"""The two kinds of actor. Both only forward calls, to code that knows nothing of Ray."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import ray

from slimecp.batch import TrainReport, TrainStep
from slimecp.cluster.pulse import RankRegister, send_pulses
from slimecp.config import Config
from slimecp.engine.host import EngineHost
from slimecp.engine.sync.transport import Receiver
from slimecp.system.network import collective_interfaces
from slimecp.system.stop_signals import ignore_stop_signals

if TYPE_CHECKING:
    from slimecp.trainer import Trainer


@dataclass(frozen=True)
class NodeFacts:
    ip: str
    gpus: tuple[str, ...]
    cores: int


def _follow_driver(directory: str) -> None:
    # On another node the folder may not exist. Ray has then put us in the job's uploaded working directory, if any.
    if os.path.isdir(directory):
        os.chdir(directory)


class HostActor(EngineHost, RankRegister):
    """Holds some GPUs of one node for the job, runs the engines placed on them, and watches their ranks."""

    def __init__(self, directory: str) -> None:
        EngineHost.__init__(self)
        RankRegister.__init__(self)
        ignore_stop_signals()  # a scheduler signals every process of a job, and the driver needs its actors to save
        _follow_driver(directory)

    def facts(self) -> NodeFacts:
        gpus = sorted(map(str, ray.get_gpu_ids()), key=lambda gpu: (len(gpu), gpu))
        return NodeFacts(ray.util.get_node_ip_address(), tuple(gpus), len(os.sched_getaffinity(0)))


class TrainerActor:
    """One trainer rank. It imports torch and Megatron in its methods, so that the driver need not."""

    def __init__(self, config: Config, rank: int, local_rank: int, address: str, directory: str) -> None:
        from slimecp.tracking import set_up_logging

        ignore_stop_signals()
        _follow_driver(directory)
        set_up_logging()
        if rank:
            logging.getLogger("slimecp").setLevel(logging.WARNING)
        for name, value in collective_interfaces(address).items():
            os.environ.setdefault(name, value)
        self._config, self._rank, self._local_rank, self._address = config, rank, local_rank, address
        self._timeout = timedelta(minutes=config.cluster.distributed_timeout_minutes)

    def report_to(self, host: Any, name: str) -> None:
        send_pulses(lambda pulse: host.note_pulse.remote(name, pulse))

    def open_store(self) -> int | None:
        """Rank 0 opens the rendezvous and returns its port. The other ranks use the time to import torch too."""
        from slimecp.engine.rendezvous import open_store

        self._store = None if self._rank else open_store(self._address, self._timeout)
        return self._store.port if self._store else None

    def build(self, master: str, port: int) -> int:
        """Returns this rank's data-parallel rank."""
        import torch
        import torch.distributed as dist

        config = self._config
        os.environ.update(MASTER_ADDR=master, MASTER_PORT=str(port))
        if config.device == "cuda":
            torch.cuda.set_device(self._local_rank)
        dist.init_process_group(
            "nccl" if config.device == "cuda" else "gloo",
            store=self._store or dist.TCPStore(master, port, timeout=self._timeout),
            rank=self._rank,
            world_size=config.world_size,
            timeout=self._timeout,
        )
        from slimecp.engine.sync.sender import WeightSender
        from slimecp.plugins.trainer_hooks import load_trainer_hooks
        from slimecp.trainer import Trainer
        from slimecp.trainer.actor_critic import ActorWithCritic

        kind = ActorWithCritic if config.algorithm.use_critic else Trainer
        self._trainer = kind(config, load_trainer_hooks(config))
        self._sender = WeightSender(config, self._rank, self._address)
        if config.device == "cuda":
            self._trainer.open_communicators()
        return self._trainer.data_parallel_rank

    def train(self, rollout_id: int, steps: tuple[TrainStep, ...]) -> TrainReport | None:
        report = self._trainer.train(rollout_id, steps)
        return None if self._rank else report

    def send_weights(self, receivers: Sequence[Receiver], version: int) -> list[str]:
        return self._sender.sync(self._trainer.named_weights, receivers, version)

    def run[T](self, work: Callable[["Trainer"], T]) -> T:
        return work(self._trainer)

    def run_on_share[T](self, work: Callable[[Any, tuple[TrainStep, ...]], T], steps: tuple[TrainStep, ...]) -> T:
        return work(self._trainer, steps)

    def ping(self) -> None:
        """Answers once the calls before it have ended."""

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._trainer, method)(*args)
