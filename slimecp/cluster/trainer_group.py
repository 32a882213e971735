"""All the trainer's ranks, called as one."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate

import ray

from slimecp.batch import TrainReport, TrainStep
from slimecp.cluster.actors import TrainerActor
from slimecp.cluster.placement import Placement, Slot, thread_count
from slimecp.cluster.remote import as_job_error, start_actor
from slimecp.cluster.session import ray_calls
from slimecp.config import Config
from slimecp.engine.sync import send_deadline
from slimecp.engine.transport import Receiver
from slimecp.errors import JobError

if TYPE_CHECKING:
    from slimecp.trainer import Trainer

_ROOT_CAUSE_SECONDS = 2


class TrainerGroup:
    """Thread-safe: every rank sees the calls in the same order."""

    def __init__(self, config: Config, placement: Placement) -> None:
        self._config = config
        self._master = placement.trainer[0].bundle.address
        self._lock = threading.RLock()
        self._data_parallel_ranks: list[int] = []
        self.rollouts_trained = 0
        self._ranks = [
            start_actor(
                TrainerActor,
                *(config, rank, slot.local_rank, slot.bundle.address),
                group=placement.group,
                bundle=slot.bundle.index,
                gpus=0,  # its host holds them, so that a colocated engine can have the same ones
                environment=_environment(config, rank, slot, placement.trainer),
            )
            for rank, slot in enumerate(placement.trainer)
        ]

    def start(self) -> None:
        port = self._on_actors(TrainerActor.open_store)[0]
        assert port is not None
        self._data_parallel_ranks = self._on_actors(TrainerActor.build, self._master, port)

    def train(self, rollout_id: int, shares: Sequence[tuple[TrainStep, ...]]) -> TrainReport:
        """`shares` are by data-parallel rank. Returns rank 0's report."""
        stored = [ray.put(share) for share in shares]
        with self._lock, ray_calls.admitted():
            self.rollouts_trained += 1
            ranks = zip(self._ranks, self._data_parallel_ranks, strict=True)
            return _results([actor.train.remote(rollout_id, stored[share]) for actor, share in ranks])[0]

    def validate(self, steps: Sequence[TrainStep]) -> dict[str, float]:
        return self._on_trainers(lambda trainer: trainer.validate(steps))[0]

    def save(self, rollout_id: int) -> None:
        self._on_trainers(lambda trainer: trainer.save(rollout_id))

    def wait_for_save(self) -> None:
        self._on_trainers(lambda trainer: trainer.wait_for_save())

    def save_hf(self, folder: str, exact: bool = False) -> None:
        self._on_trainers(lambda trainer: trainer.save_hf(folder, exact))

    def offload(self) -> None:
        self._on_trainers(lambda trainer: trainer.offload())

    def onload(self) -> None:
        self._on_trainers(lambda trainer: trainer.onload())

    def call(self, method: str, *args: Any) -> list[Any]:
        """Calls any method of `Trainer` by its name on every rank, and returns the results by rank."""
        return self._on_actors(TrainerActor.call, method, *args)

    def send_weights(self, receivers: Sequence[Receiver], version: int) -> list[str]:
        timeout = send_deadline(self._config)
        return list(self._on_actors_within(timeout, TrainerActor.send_weights, receivers, version)[0])

    def check_alive(self) -> None:
        """Raises `JobError` if an idle rank has died. A call in progress reports such a death itself."""
        if self._lock.acquire(blocking=False):
            try:
                self._on_actors_within(60 * self._config.cluster.distributed_timeout_minutes, TrainerActor.ping)
            finally:
                self._lock.release()

    def stop(self) -> None:
        for actor in self._ranks:
            ray.kill(actor)

    def _on_trainers[T](self, work: Callable[["Trainer"], T]) -> list[T]:
        """`work` is pickled, so it must not refer to this group."""
        return self._on_actors(TrainerActor.run, work)

    def _on_actors[**P, T](
        self, method: Callable[Concatenate[TrainerActor, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        return self._on_actors_within(None, method, *args, **kwargs)

    def _on_actors_within[**P, T](
        self,
        timeout: float | None,
        method: Callable[Concatenate[TrainerActor, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        with self._lock, ray_calls.admitted():
            return _results([getattr(actor, method.__name__).remote(*args, **kwargs) for actor in self._ranks], timeout)


def _results(calls: list[ray.ObjectRef], timeout: float | None = None) -> list[Any]:
    """Raises as soon as one rank fails, since the others may be waiting for it in a collective."""
    results, pending, started = {}, calls, time.monotonic()
    while pending:
        finished, pending = ray.wait(pending, timeout=1)
        try:
            results.update({call: ray.get(call) for call in finished})
        except ray.exceptions.RayError:
            raise _root_cause(calls, finished[0]) from None
        if pending and timeout and time.monotonic() - started > timeout:
            ranks = [calls.index(call) for call in pending]
            raise JobError(f"trainer ranks {ranks} did not answer within {timeout:g} s")
    return [results[call] for call in calls]


def _root_cause(calls: list[ray.ObjectRef], first: ray.ObjectRef) -> Exception:
    """When a rank's process dies, its peers' broken connections are often reported before its death is."""
    finished, _ = ray.wait(calls, num_returns=len(calls), timeout=_ROOT_CAUSE_SECONDS)
    errors = {}
    for call in finished:
        try:
            ray.get(call)
        except ray.exceptions.RayError as error:
            errors[call] = error
    culprit = next((call for call in errors if not isinstance(errors[call], ray.exceptions.RayTaskError)), first)
    return as_job_error(errors[culprit], f"trainer rank {calls.index(culprit)}")


def _environment(config: Config, rank: int, slot: Slot, slots: Sequence[Slot]) -> dict[str, str]:
    variables = {
        "RANK": rank,
        "LOCAL_RANK": slot.local_rank,
        "WORLD_SIZE": config.world_size,
        "OMP_NUM_THREADS": thread_count(slot, slots),
        "CUDA_VISIBLE_DEVICES": ",".join(slot.bundle.node.gpus),
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": 1,
    }
    if config.device == "cuda":
        defaults = {
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # Megatron overlaps tensor-parallel traffic only with this
            "NCCL_CUMEM_ENABLE": "0",  # SGLang's default; both ends of the weight broadcast must agree
        }
        if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ | config.cluster.train_env_vars:
            defaults["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # else varied lengths fragment memory
        variables |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    return {name: str(value) for name, value in (variables | config.cluster.train_env_vars).items()}
