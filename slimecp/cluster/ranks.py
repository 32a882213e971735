"""The processes of one trainer, from their start to their end: calls to all of them, and why one failed."""

import contextlib
import os
import secrets
from collections.abc import Sequence
from typing import Any

import ray

from slimecp.cluster.placement import Placement, Slot, thread_count
from slimecp.cluster.pulse import Pulse, Vigil
from slimecp.cluster.remote import actor_of, as_job_error, start_actor
from slimecp.config import Config
from slimecp.errors import JobError, TrainerLost, UsageError
from slimecp.planner.communicators import broadcasts_weights
from slimecp.system.threads import for_each

_ROOT_CAUSE_SECONDS = 2
_STRAGGLER_SECONDS = 10
_LOOK_SECONDS = 2
# By name, since the driver does not import torch. A gloo error is a plain RuntimeError that names its source file.
_PEER_OR_DEVICE_ERRORS = {"DistError", "AcceleratorError"}


class Ranks:
    def __init__(self, kind: type, config: Config, placement: Placement) -> None:
        self.lost: TrainerLost | None = None
        self._ended = False
        self._hosts = [slot.bundle.host for slot in placement.trainer]
        self._names = [secrets.token_hex(8) for _ in placement.trainer]
        self._unanswered: list[ray.ObjectRef] = []  # of a call that failed on another rank
        self.actors = [
            start_actor(
                kind,
                *(config, rank, slot.local_rank, slot.bundle.address),
                group=placement.group,
                bundle=slot.bundle.index,
                gpus=0,  # its host holds them, so that a colocated engine can have the same ones
                environment=_environment(config, rank, slot, placement.trainer),
            )
            for rank, slot in enumerate(placement.trainer)
        ]
        for actor, host, name in zip(self.actors, self._hosts, self._names, strict=True):
            actor.report_to.remote(actor_of(host), name)

    def results(self, calls: list[ray.ObjectRef], vigil: Vigil) -> list[Any]:
        """Raises as soon as one rank fails, since the others may be waiting for it in a collective."""
        try:
            return self._results(calls, vigil)
        except (JobError, UsageError) as error:
            if self._ended and not self.lost:
                raise JobError("the trainer was stopped") from None
            self._unanswered = calls
            if isinstance(error, TrainerLost):
                self.lost = self.lost or error
            raise

    def are_idle(self) -> bool:
        """False if a failed call has left a rank behind in a collective."""
        calls = self._unanswered
        return not (calls and ray.wait(calls, num_returns=len(calls), timeout=_STRAGGLER_SECONDS)[1])

    def end(self) -> None:
        self._ended = True
        for actor in self.actors:
            ray.kill(actor)
        with contextlib.suppress(JobError):  # a host that has died has nothing left to end
            for_each(set(self._hosts), lambda host: host.end_ranks(self._names))

    def _results(self, calls: list[ray.ObjectRef], vigil: Vigil) -> list[Any]:
        results, pending = {}, calls
        while pending:
            finished, pending = ray.wait(pending, timeout=_LOOK_SECONDS)
            try:
                results.update({call: ray.get(call) for call in finished})
            except ray.exceptions.RayError:
                raise self._root_cause(calls, finished[0]) from None
            if not finished and (hang := vigil.verdict(self._pulses(list(map(calls.index, pending))), _LOOK_SECONDS)):
                raise TrainerLost(hang)
        return [results[call] for call in calls]

    def _pulses(self, ranks: list[int]) -> dict[int, Pulse | None]:
        by_host = for_each({self._hosts[rank] for rank in ranks}, lambda host: host.pulses())
        by_name = {name: pulse for pulses in by_host for name, pulse in pulses.items()}
        return {rank: by_name.get(self._names[rank]) for rank in ranks}

    def _root_cause(self, calls: list[ray.ObjectRef], first: ray.ObjectRef) -> Exception:
        """When a rank fails, its peers' broken connections are often reported before its own failure is."""
        finished, _ = ray.wait(calls, num_returns=len(calls), timeout=_ROOT_CAUSE_SECONDS)
        errors = {}
        for call in dict.fromkeys([first, *finished]):
            try:
                ray.get(call)
            except ray.exceptions.RayError as error:
                errors[calls.index(call)] = error
        raised = {rank for rank in errors if isinstance(errors[rank], ray.exceptions.RayTaskError)}
        rank = min(errors, key=lambda rank: (rank in raised, rank in raised and _is_from_outside(errors[rank])))
        cause, name = errors[rank], f"trainer rank {rank}"
        if rank not in raised and self._ran_out_of_memory(rank, cause):
            return JobError(f"{name} was killed because its node ran out of memory: {cause}")
        failure = as_job_error(cause, name)
        return TrainerLost(str(failure)) if rank not in raised or _is_from_outside(cause) else failure

    def _ran_out_of_memory(self, rank: int, death: ray.exceptions.RayError) -> bool:
        if isinstance(death, ray.exceptions.OutOfMemoryError):
            return True
        return self._hosts[rank].was_killed_for_memory(self._names[rank])


def _is_from_outside(error: Any) -> bool:
    """Whether a rank's exception comes from a peer, the network or the device, and not from the code that it ran."""
    cause, text = error.cause, str(error.cause)
    if isinstance(cause, JobError | UsageError) or "out of memory" in text:
        return False
    return "gloo/transport" in text or any(kind.__name__ in _PEER_OR_DEVICE_ERRORS for kind in type(cause).__mro__)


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
        defaults = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # Megatron overlaps tensor-parallel traffic only with this
        if broadcasts_weights(config):
            # SGLang's default, on which both ends must agree. It makes NCCL connect even what is never used.
            defaults["NCCL_CUMEM_ENABLE"] = "0"
        if config.self_checks.deterministic_mode:
            defaults |= {"NCCL_ALGO": "Ring", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ | config.cluster.train_env_vars:
            defaults["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # else varied lengths fragment memory
        variables |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    return {name: str(value) for name, value in (variables | config.cluster.train_env_vars).items()}
