"""A sample's optional per-token values, as the compact arrays that travel with its sequence.

A new column is one reader here. Nothing between this file and the code that uses the column needs to know of it.
"""

from collections.abc import Callable

import numpy as np

from slimecp.batch import ROLLOUT_LOG_PROBS, ROUTED_EXPERTS, TEACHER_LOG_PROBS, Column
from slimecp.config import Config
from slimecp.packing.fields import CORRECTIONS_NEED, log_probs
from slimecp.routed_experts import RoutingShape, checked_rows, id_type
from slimecp.sample import Sample


def read_columns(sample: Sample, config: Config) -> dict[str, Column]:
    """Raises ValueError for one that is malformed, or missing although the job needs it."""
    columns = {name: read(sample, config) for name, read in _READERS.items()}
    return {name: values for name, values in columns.items() if values is not None}


def _rollout_log_probs(sample: Sample, config: Config) -> Column | None:
    needed = config.algorithm.use_tis or config.algorithm.use_rollout_logprobs
    return log_probs(sample, ROLLOUT_LOG_PROBS, CORRECTIONS_NEED if needed else None)


def _teacher_log_probs(sample: Sample, config: Config) -> Column | None:
    needed = config.distillation.use_opd and not config.distillation.trainer_runs_teacher
    return log_probs(sample, TEACHER_LOG_PROBS, "--opd-type sglang needs" if needed else None)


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
