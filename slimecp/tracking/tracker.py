"""Sends each set of metrics to every destination that the flags turn on."""

import logging
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, Self

from slimecp.config import Config
from slimecp.errors import UsageError
from slimecp.tracking.dashboards import TensorBoard, Wandb
from slimecp.tracking.metrics_file import MetricsFile

logger = logging.getLogger(__name__)

AXES = ("train/step", "eval/step", "rollout/step")


class Destination(Protocol):
    def write(self, metrics: Mapping[str, Any], axis: str) -> None: ...

    def close(self, failed: bool) -> None: ...


class Tracker:
    """A context manager. Once it is open, a destination's failure is reported and never ends the job."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._destinations: list[Destination] = []
        self._failing: set[Destination] = set()
        self._lock = threading.Lock()  # asynchronous generation logs from its own thread

    def __enter__(self) -> Self:
        flags = self._config.tracking
        try:
            if flags.metrics_file:
                self._destinations.append(MetricsFile(Path(flags.metrics_file)))
            if flags.use_tensorboard:
                self._destinations.append(TensorBoard(self._config))
            if flags.use_wandb:
                self._destinations.append(Wandb(self._config))
        except BaseException as error:
            self.__exit__(type(error))
            if isinstance(error, OSError):
                raise UsageError(f"cannot write metrics to {error.filename}: {error.strerror}") from None
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        while self._destinations:
            destination = self._destinations.pop()
            try:
                destination.close(failed=error_type is not None)
            except Exception as error:
                logger.warning("Could not close %s: %s", type(destination).__name__, error)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """`metrics` holds its axis: `train/step` in optimizer steps, or `rollout/step` or `eval/step` in rollouts."""
        if not metrics:
            return
        axis = next((axis for axis in AXES if axis in metrics), None)
        if axis is None:
            raise ValueError(f"metrics need one of the keys {', '.join(AXES)}; got {', '.join(metrics)}")
        # Plugins may hand over numpy or torch values.
        values = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()}
        if self._config.tracking.wandb_always_use_train_step:
            for name in values.keys() & {"eval/step", "rollout/step"}:
                values[name] *= self._config.rollout.num_steps_per_rollout
        with self._lock:
            for destination in self._destinations:
                self._write(destination, values, axis)

    def _write(self, destination: Destination, values: Mapping[str, Any], axis: str) -> None:
        try:
            destination.write(values, axis)
        except Exception as error:
            if destination not in self._failing:
                logger.warning("%s is losing metrics: %s", type(destination).__name__, error)
            self._failing.add(destination)
        else:
            self._failing.discard(destination)
