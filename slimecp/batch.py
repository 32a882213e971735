"""The records that carry a rollout from the driver to the trainer.

They hold numpy arrays, so Ray hands one read-only copy to all the ranks of a node.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TrainSequence:
    """One sample, reduced to what training needs. The response is the tail of `tokens`."""

    tokens: NDArray[np.int32]  # [prompt + response], with at least one prompt token
    loss_mask: NDArray[np.bool_]  # [response]
    mask_total: int  # mask sum, pooled over the siblings of a list-returning generator
    reward: float = 0.0  # after group normalisation
    raw_reward: float = 0.0
    rollout_log_probs: NDArray[np.float32] | None = None  # [response]
    truncated: bool = False
    index: int = 0  # the sample's running number, for messages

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


@dataclass(frozen=True)
class TrainStep:
    """One data-parallel rank's share of an optimizer step, with the divisors of the whole step."""

    micro_batches: tuple[MicroBatch, ...]
    global_batch_size: int  # siblings count as one
    global_token_count: int  # sum over all ranks' sequences of max(1, mask sum)


@dataclass(frozen=True)
class TrainReport:
    """What the trainer measured during one rollout, under the names that are logged."""

    steps: tuple[dict[str, float], ...]
    rollout: dict[str, float]
