"""Starting actors, and turning their failures into the job's own errors."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from slimecp.cluster.session import ray_calls
from slimecp.errors import JobError, UsageError
from slimecp.system.process import added_import_paths


def start_actor(
    kind: type, *args: Any, group: PlacementGroup, bundle: int, gpus: int, environment: Mapping[str, str]
) -> Any:
    """The actor imports what the driver can import. Its constructor also gets the driver's working directory."""
    variables = {
        "PYTHONPATH": os.pathsep.join(added_import_paths()),
        "RAY_worker_niceness": "0",  # at Ray's usual 15, any other load on the node starves the job
        **environment,
    }
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
    options = {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": strategy, "runtime_env": {"env_vars": variables}}
    return ray.remote(kind).options(**options).remote(*args, os.getcwd())


def as_job_error(error: ray.exceptions.RayError, actor: str) -> Exception:
    if not isinstance(error, ray.exceptions.RayTaskError):
        return JobError(f"{actor} died: {error}")
    if isinstance(error.cause, UsageError | JobError):
        return error.cause
    return JobError(f"{actor} failed:\n{error}")


class RemoteObject:
    """Makes an actor's methods ordinary blocking calls."""

    def __init__(self, actor: Any, name: str, timeout: float) -> None:
        self._actor, self._name, self._timeout = actor, name, timeout

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            try:
                with ray_calls.admitted():
                    return ray.get(getattr(self._actor, method).remote(*args), timeout=self._timeout)
            except ray.exceptions.GetTimeoutError:
                raise JobError(f"{self._name} did not answer within {self._timeout:g} s") from None
            except ray.exceptions.RayError as error:
                raise as_job_error(error, self._name) from None

        return call


def actor_of(remote: Any) -> Any:
    """The handle behind a `RemoteObject`, for calls that nobody waits for."""
    return remote._actor
