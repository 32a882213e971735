"""All the trainer's ranks, called as one."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate

import ray

from slimecp.batch import Column, Shares, TrainReport, TrainStep, with_columns
from slimecp.cluster.actors import TrainerActor
from slimecp.cluster.placement import Placement
from slimecp.cluster.pulse import Vigil
from slimecp.cluster.ranks import Ranks
from slimecp.cluster.session import ray_calls
from slimecp.config import Config
from slimecp.engine.sync.protocol import send_deadline
from slimecp.engine.sync.transport import Receiver
from slimecp.errors import TrainerLost
from slimecp.system.restart_limit import RestartLimit
from slimecp.system.threads import in_background
from slimecp.weights.checkpoint_folder import Kind

if TYPE_CHECKING:
    from slimecp.trainer import Trainer

type ShareWork[T] = Callable[[Any, tuple[TrainStep, ...]], T]  # takes a rank's trainer and its share

_START_SECONDS = 600  # Ray may first have to set up the job's environment on a node
_DISK_SECONDS = 3600  # one fsync of a rank's whole share


class TrainerGroup:
    """Thread-safe: every rank sees the calls in the same order."""

    def __init__(self, config: Config, placement: Placement) -> None:
        self._config, self._placement = config, placement
        self._timeout = 60 * config.cluster.distributed_timeout_minutes
        self._lock = threading.Lock()
        self._data_parallel_ranks: list[int] = []
        self.rollouts_trained = 0  # by the present ranks
        self.restarts = RestartLimit(config.cluster.max_trainer_restarts)
        self.fruitless_restarts = 0  # since a rollout was last trained for the first time
        self._furthest_rollout = -1
        self._ranks = Ranks(TrainerActor, config, placement)

    @property
    def lost(self) -> TrainerLost | None:
        """Once it is set, every call raises it, until `replace_ranks`."""
        return self._ranks.lost

    def start(self) -> None:
        patience = max(self._timeout, _START_SECONDS)
        port = self._on_actors(Vigil(patience, patience), TrainerActor.open_store)[0]
        assert port is not None
        master = self._placement.trainer[0].bundle.address
        self._data_parallel_ranks = self._on_actors(self._vigil(patience), TrainerActor.build, master, port)

    def replace_ranks(self, config: Config) -> None:
        """Between `stop` and another `start`. `config` says where the new ranks find their weights."""
        with self._lock:
            self._config, self._ranks = config, Ranks(TrainerActor, config, self._placement)
            self.rollouts_trained, self.fruitless_restarts = 0, self.fruitless_restarts + 1

    def train(self, rollout_id: int, shares: Sequence[tuple[TrainStep, ...]]) -> TrainReport:
        """`shares` are by data-parallel rank. Returns rank 0's report."""
        stored = [ray.put(share) for share in shares]

        def submit(actors: list[Any]) -> list[ray.ObjectRef]:
            self.rollouts_trained += 1
            ranks = zip(actors, self._data_parallel_ranks, strict=True)
            return [actor.train.remote(rollout_id, stored[share]) for actor, share in ranks]

        report = self._await(submit, self._vigil())[0]
        if rollout_id > self._furthest_rollout:
            self._furthest_rollout, self.fruitless_restarts = rollout_id, 0
        return report

    def add_log_probs(self, shares: Shares) -> Shares:
        """The old policy's and the reference's, ahead of `train`, which then does not compute them again."""
        return self.annotated(shares, lambda trainer, steps: trainer.annotate(steps))

    def annotated(self, shares: Shares, work: ShareWork[list[dict[str, Column]] | None]) -> Shares:
        """One rank of each replica answers with new columns for its sequences."""
        answers = zip(self._data_parallel_ranks, self.on_shares(shares, work), strict=True)
        columns = {share: answer for share, answer in answers if answer is not None}
        return [with_columns(steps, columns[share]) for share, steps in enumerate(shares)]

    def on_shares[T](self, shares: Shares, work: ShareWork[T]) -> list[T]:
        stored = [ray.put(share) for share in shares]

        def submit(actors: list[Any]) -> list[ray.ObjectRef]:
            ranks = zip(actors, self._data_parallel_ranks, strict=True)
            return [actor.run_on_share.remote(work, stored[share]) for actor, share in ranks]

        return self._await(submit, self._vigil())

    def capacity(self) -> int:
        return self._on_trainers(lambda trainer: trainer.capacity())[0]

    def validate(self, steps: Sequence[TrainStep]) -> dict[str, float]:
        return self._on_trainers(lambda trainer: trainer.validate(steps))[0]

    def save(self, rollout_id: int, weight_version: int | None = None, kind: Kind = "regular") -> None:
        self._on_trainers(lambda trainer: trainer.save(rollout_id, weight_version, kind), _DISK_SECONDS)

    def checkpoint_bytes(self) -> int:
        return sum(self._on_trainers(lambda trainer: trainer.checkpoint_bytes()))

    def wait_for_save(self) -> None:
        self._on_trainers(lambda trainer: trainer.wait_for_save(), _DISK_SECONDS)

    def save_hf(self, folder: str, exact: bool = False, rollouts: int | None = None) -> None:
        self._on_trainers(lambda trainer: trainer.save_hf(folder, exact, rollouts), _DISK_SECONDS)

    def fingerprint(self) -> object:
        """Equal to an earlier one if no rank's weights have been touched since."""
        return self._on_trainers(lambda trainer: trainer.fingerprint())

    def offload(self) -> None:
        self._on_trainers(lambda trainer: trainer.offload())

    def onload(self) -> None:
        self._on_trainers(lambda trainer: trainer.onload())

    def call(self, method: str, *args: Any) -> list[Any]:
        """Calls any method of `Trainer` by its name on every rank, and returns the results by rank."""
        return self._on_actors(self._vigil(), TrainerActor.call, method, *args)

    def send_weights(self, receivers: Sequence[Receiver], version: int) -> list[str]:
        vigil = self._vigil(send_deadline(self._config))
        return list(self._on_actors(vigil, TrainerActor.send_weights, receivers, version)[0])

    def check_alive(self) -> None:
        """Raises `TrainerLost` if an idle rank has died or frozen. A call in progress reports that itself."""
        if not self._lock.locked():
            self._on_actors(self._vigil(), TrainerActor.ping)

    def is_healthy(self) -> bool:
        """Waits for a call in progress, and tells whether the ranks can take another."""
        with self._lock, ray_calls.admitted():
            return not self.lost and self._ranks.are_idle()

    def stop(self) -> None:
        """Calls in progress fail with `JobError`, and not as a loss."""
        self._ranks.end()

    def _vigil(self, may_stand_still: float = 0) -> Vigil:
        return Vigil(self._timeout, max(self._timeout, may_stand_still))

    def _on_trainers[T](self, work: Callable[["Trainer"], T], may_stand_still: float = 0) -> list[T]:
        """`work` is pickled, so it must not refer to this group."""
        return self._on_actors(self._vigil(may_stand_still), TrainerActor.run, work)

    def _on_actors[**P, T](
        self, vigil: Vigil, method: Callable[Concatenate[TrainerActor, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        name = method.__name__
        return self._await(lambda actors: [getattr(actor, name).remote(*args, **kwargs) for actor in actors], vigil)

    def _await(self, submit: Callable[[list[Any]], list[ray.ObjectRef]], vigil: Vigil) -> list[Any]:
        def call() -> list[Any]:
            with self._lock, ray_calls.admitted():
                if self.lost:
                    raise self.lost
                return self._ranks.results(submit(self._ranks.actors), vigil)

        # Off the main thread, where a signal's exception could leave the call made on some ranks only.
        return in_background(call).result()
