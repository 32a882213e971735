"""The per-token quantities that losses work on.

Losses always see whole responses. The ranks of a context-parallel group exchange their log-probs, one number per
token, so every formula here is the same at every CP size.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from slimecp.batch import TrainSequence


@dataclass
class Response:
    """What the trainer has worked out about one sequence. Tensors are on the host, one entry per response token."""

    sequence: TrainSequence
    mask: Tensor
    rollout_log_probs: Tensor | None = None
    old_log_probs: Tensor | None = None  # None when the training pass itself is the old policy
    ref_log_probs: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None
    trainer_log_probs: Tensor | None = None  # from before the rollout's updates, when the old ones are the engine's
    teacher_log_probs: Tensor | None = None
    values: Tensor | None = None  # the critic's, before it trained on this rollout
    hook_mask_total: float | None = None  # a hook's, in place of the sequence's
    has_hook_returns: bool = False

    @classmethod
    def of(cls, sequence: TrainSequence) -> "Response":
        """A column fills the field of its name."""
        columns = {item.name: sequence.column(item.name) for item in fields(cls)} | {"mask": sequence.loss_mask}
        # Views of Ray's one read-only copy, which nothing here writes to.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            tensors: Any = {name: torch.from_numpy(each) for name, each in columns.items() if each is not None}
        return cls(sequence, **tensors)

    @property
    def mask_total(self) -> float:
        return self.sequence.mask_total if self.hook_mask_total is None else self.hook_mask_total

    def masked_mean(self, values: Tensor) -> float:
        return float(values[self.mask].sum(dtype=torch.float64)) / max(1, self.mask_total)


class ResponseBatch:
    """The responses of one micro-batch, end to end on the device."""

    def __init__(self, responses: Sequence[Response], per_token: bool, device: torch.device) -> None:
        self.responses, self.per_token, self.device = responses, per_token, device
        self.lengths = [response.sequence.response_length for response in responses]
        self.mask = torch.cat([response.mask for response in responses]).to(device)

    def joined(self, field: str) -> Tensor | None:
        """One of `Response`'s tensors. It is zero on masked tokens, whatever a plugin left there."""
        values = [getattr(response, field) for response in self.responses]
        if all(value is None for value in values):
            return None
        filled = [torch.zeros(n) if value is None else value for value, n in zip(values, self.lengths, strict=True)]
        return torch.cat(filled).to(self.device, torch.float32).masked_fill(~self.mask, 0)

    def spread(self, per_response: Sequence[float] | Tensor) -> Tensor:
        return torch.as_tensor(per_response, device=self.device)[self._owner]

    def total(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """This micro-batch's part of the reduction, before the step's divisor. `mask` changes only numerators."""
        values = torch.where(self.mask if mask is None else mask, values, 0)
        return (values if self.per_token else values / self._mask_totals).sum()

    def response_means(self, values: Tensor) -> Tensor:
        """Each token gets the masked mean of its whole response."""
        pairs = zip(values.masked_fill(~self.mask, 0).split(self.lengths), self.mask.split(self.lengths), strict=True)
        return self.spread(torch.stack([part.sum() / mask.sum().clamp(min=1) for part, mask in pairs]))

    @cached_property
    def _owner(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.lengths)).to(self.device)

    @cached_property
    def _mask_totals(self) -> Tensor:
        return self.spread([max(1, response.mask_total) for response in self.responses])
