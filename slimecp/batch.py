"""The records that carry a rollout from the driver to the trainer.

They hold numpy arrays, so Ray hands one read-only copy to all the ranks of a node.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from slimecp.image_spans import ImageSpan

# One row for each response token, or for each of all the tokens. There is always a prompt, so the length tells which.
type Column = NDArray[Any]

ROLLOUT_LOG_PROBS = "rollout_log_probs"  # float32 [response], the engine's
TEACHER_LOG_PROBS = "teacher_log_probs"  # float32 [response]
ROUTED_EXPERTS = "routed_experts"  # uint8 or int16 [tokens, layers, top-k], the engine's choice
VALUES = "values"  # float32 [response], the critic's


@dataclass(frozen=True)
class TrainSequence:
    """One sample, reduced to what training needs. The response is the tail of `tokens`."""

    tokens: NDArray[np.int32]  # [prompt + response], with at least one prompt token
    loss_mask: NDArray[np.bool_]  # [response]
    mask_total: float  # mask sum, pooled over siblings, unless a plugin gave its own
    reward: float = 0.0  # after group normalisation
    raw_reward: float = 0.0
    rollout_log_probs: NDArray[np.float32] | None = None  # [response]
    truncated: bool = False
    index: int = 0  # the sample's running number, for messages
    rollout_id: int | None = field(default=None, kw_only=True)  # shared by the siblings of an episode
    columns: Mapping[str, Column] = field(default_factory=dict, kw_only=True)  # read them with `column`
    image_spans: tuple[ImageSpan, ...] = field(default=(), kw_only=True)  # in the order of `tokens`
    # Packing sets this: how many first tokens it has in common with the sequence before it in its micro-batch.
    shared_prefix: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        for name, values in self.columns.items():
            if len(values) not in (self.response_length, len(self.tokens)):
                raise ValueError(
                    f"the column {name} has {len(values)} rows, for {self.response_length} response tokens "
                    f"of {len(self.tokens)}"
                )
        if ROLLOUT_LOG_PROBS in self.columns:  # the one column that has a field of its own
            others = dict(self.columns)
            object.__setattr__(self, "rollout_log_probs", others.pop(ROLLOUT_LOG_PROBS))
            object.__setattr__(self, "columns", others)

    def column(self, name: str) -> Column | None:
        return self.rollout_log_probs if name == ROLLOUT_LOG_PROBS else self.columns.get(name)

    def with_columns(self, columns: Mapping[str, Column]) -> Self:
        return replace(self, columns={**self.columns, **columns})

    @property
    def response_length(self) -> int:
        return len(self.loss_mask)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.loss_mask)


@dataclass(frozen=True)
class MicroBatch:
    """Sequences that go through the model as one packed stream. An empty one keeps a rank in step with others."""

    sequences: tuple[TrainSequence, ...]

    @property
    def lengths(self) -> list[int]:
        return [len(sequence.tokens) for sequence in self.sequences]

    @property
    def shared(self) -> list[int]:
        """Of each sequence, the tokens that are computed once, for the sequence before it."""
        return [sequence.shared_prefix for sequence in self.sequences]


@dataclass(frozen=True)
class TrainStep:
    """One data-parallel rank's share of an optimizer step, with the divisors of the whole step."""

    micro_batches: tuple[MicroBatch, ...]
    global_batch_size: int  # siblings count as one
    global_token_count: int  # sum over all ranks' sequences of max(1, mask sum)


type Shares = Sequence[tuple[TrainStep, ...]]  # a rollout's steps, by data-parallel rank


def with_columns(steps: Sequence[TrainStep], columns: Iterable[Mapping[str, Column]]) -> tuple[TrainStep, ...]:
    """`columns` has an entry for each sequence of the steps, in their order."""
    pending = iter(columns)

    def extended(batch: MicroBatch) -> MicroBatch:
        return replace(batch, sequences=tuple(each.with_columns(next(pending)) for each in batch.sequences))

    return tuple(replace(step, micro_batches=tuple(map(extended, step.micro_batches))) for step in steps)


@dataclass(frozen=True)
class TrainReport:
    """What the trainer measured during one rollout, under the names that are logged."""

    steps: tuple[dict[str, float], ...]
    rollout: dict[str, float]
