"""The places where a user's code can replace part of the loss. `slimecp.plugins` adapts slime's signatures to these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from slimecp.losses.responses import Response, ResponseBatch

Metrics = dict[str, Tensor]


class Predictions(Protocol):
    def scores(self) -> tuple[Tensor, Tensor]: ...
    def logits(self) -> Tensor: ...


@dataclass(frozen=True)
class LossHooks:
    # Fills in each response's advantages and returns.
    advantages: Callable[[Sequence[Response]], None] | None = None
    # Edits the responses of a rollout, given its id, once they have advantages.
    postprocess: Callable[[int, Sequence[Response]], None] | None = None
    # (batch, per-token loss, the trainer's log-probs before its updates) -> per-token loss, mask and per-token metrics.
    mismatch: Callable[[ResponseBatch, Tensor, Tensor], tuple[Tensor, Tensor, Metrics]] | None = None
    # (batch, per-token loss, mask) -> the policy term, before the step's divisor.
    reduce_policy_loss: Callable[[ResponseBatch, Tensor, Tensor], Tensor] | None = None
    # -> loss and metrics, before the step's divisor.
    loss: Callable[[ResponseBatch, Predictions], tuple[Tensor, Metrics]] | None = None

    # These see Megatron's objects and no responses, so they do not count where hooks are compared with none.
    at_start: Callable[[], None] | None = field(default=None, compare=False)
    # (the model, whose log-probs follow: "ref_", "teacher_" or "")
    before_scoring: Callable[[nn.Module, str], None] | None = field(default=None, compare=False)
    # (rollout id, step within it, the model, Megatron's optimizer and its schedule)
    before_step: Callable[[int, int, nn.Module, Any, Any], None] | None = field(default=None, compare=False)

    @property
    def edit_responses(self) -> bool:
        return bool(self.advantages or self.postprocess)
