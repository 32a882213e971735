"""What a trainer is given to make it an actor or a critic: a head, and an objective that reads it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from slimecp.config import Config
from slimecp.losses.hooks import Metrics
from slimecp.trainer.heads import LanguageHead, ModelHead
from slimecp.trainer.mtp import MtpHead
from slimecp.trainer.objective import MicroBatches, Objective
from slimecp.trainer.side_head import SideHead


class TrainingObjective[Out](Protocol):
    def annotate(self, micro_batches: MicroBatches) -> Sequence[str]:
        """Fills, and names, the fields of the responses that the other role needs before it trains."""

    def prepare(self, rollout_id: int, micro_batches: MicroBatches, steps: int) -> dict[str, float]:
        """Gives the responses what `loss` needs. Returns per-sample means to log, summed over the samples."""

    def loss(self, output: Out) -> tuple[Tensor, Metrics]:
        """One micro-batch's, before the step's divisor."""


@dataclass(frozen=True)
class Role[Out]:
    name: str  # of its training phase, as in perf/actor_train_time
    head: Callable[[Config, ProcessGroupCollection], ModelHead[Out]]
    objective: Callable[..., TrainingObjective[Out]]  # takes the arguments of `Objective`
    scores_masked: bool = False  # whether the head also runs on response tokens that have no loss
    side_head: Callable[[Config, ProcessGroupCollection], SideHead] = MtpHead  # if the architecture has a draft


ACTOR: Role[Any] = Role("actor", LanguageHead, Objective)
