"""A sample's optional per-token values, as the compact arrays that travel with its sequence.

A new column is one reader here. Nothing between this file and the code that uses the column needs to know of it.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimecp.batch import ROLLOUT_LOG_PROBS, ROUTED_EXPERTS, TEACHER_LOG_PROBS, Column
from slimecp.config import Config
from slimecp.routed_experts import RoutingShape, checked_rows, id_type
from slimecp.sample import Sample


def read_columns(sample: Sample, config: Config) -> dict[str, Column]:
    """Raises ValueError for one that is malformed, or missing although the job needs it."""
    columns = {name: read(sample, config) for name, read in _READERS.items()}
    return {name: values for name, values in columns.items() if values is not None}


def check_length(name: str, values: Sequence[Any], sample: Sample) -> None:
    if len(values) != sample.response_length:
        raise ValueError(f"{name} has {len(values)} entries, but response_length is {sample.response_length}")


def as_list(values: Any) -> list[Any]:
    if isinstance(values, list):
        return values
    # Plugins may hand over arrays or tensors, whose raw bytes must not be taken for values.
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _rollout_log_probs(sample: Sample, config: Config) -> Column | None:
    needed = config.algorithm.use_tis or config.algorithm.use_rollout_logprobs
    return _log_probs(ROLLOUT_LOG_PROBS, sample, "--use-tis and --use-rollout-logprobs need" if needed else None)


def _teacher_log_probs(sample: Sample, config: Config) -> Column | None:
    needed = config.distillation.use_opd and not config.distillation.trainer_runs_teacher
    return _log_probs(TEACHER_LOG_PROBS, sample, "--opd-type sglang needs" if needed else None)


def _log_probs(name: str, sample: Sample, who_needs: str | None) -> NDArray[np.float32] | None:
    values = getattr(sample, name)
    if values is None:
        if who_needs is None:
            return None
        if sample.remove_sample or not sample.effective_response_length:
            return np.zeros(sample.response_length, np.float32)
        raise ValueError(f"{name} is missing, which {who_needs}")
    try:
        values = as_list(values)
        check_length(name, values, sample)
        # A rollout can hold 10^8 tokens, and `struct` reads a list several times as fast as numpy does.
        packed = struct.Struct(f"{sample.response_length}f").pack(*values)
    except (struct.error, OverflowError, TypeError):
        raise ValueError(f"{name} must be a flat list of numbers") from None
    log_probs = np.frombuffer(packed, np.float32)
    if not np.isfinite(log_probs).all():
        raise ValueError(f"{name} holds a value that is not finite")
    return log_probs


def _routed_experts(sample: Sample, config: Config) -> Column | None:
    """Tokens that the engine has not read, as the last one, get experts in turn, which spreads their load."""
    if not config.routing.use_rollout_routing_replay:
        return None
    shape = RoutingShape.of(config.architecture)
    given = checked_rows(sample, shape)
    experts = np.empty((len(sample.tokens), *given.shape[1:]), id_type(shape.experts))
    in_turn = np.arange((len(experts) - len(given)) * shape.top_k) % shape.experts
    experts[: len(given)], experts[len(given) :] = given, in_turn.reshape(-1, 1, shape.top_k)
    return experts


_READERS: dict[str, Callable[[Sample, Config], Column | None]] = {
    ROLLOUT_LOG_PROBS: _rollout_log_probs,
    TEACHER_LOG_PROBS: _teacher_log_probs,
    ROUTED_EXPERTS: _routed_experts,
}
