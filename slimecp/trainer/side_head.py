"""A further head, which learns beside the policy and never changes it.

It reads detached values, and has gradient buffers and an optimizer of its own. So the policy's gradients are cut
between the same ranks, summed in the same order and clipped by the same norm as without it.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from slimecp.blocks.model_table import draft_table
from slimecp.config import Config
from slimecp.config.freezing import frozen_parameters
from slimecp.losses.responses import Response
from slimecp.models.common import Pack
from slimecp.trainer.optimizer import Optimizer, with_gradient_buffers
from slimecp.trainer.ranks import from_all_ranks

logger = logging.getLogger(__name__)


class SideHead(Protocol):
    """Its weights are the architecture's draft."""

    name: str  # its metrics are train/<name>_...
    loss_scale: float

    def attach(self, holder: nn.Module) -> None:
        """Adds its modules, under the names that its entries give. Called on the last stage alone."""

    def per_label(
        self, policy: nn.Module, responses: Sequence[Response], hidden: Tensor, pack: Pack
    ) -> dict[str, Tensor]:
        """`loss` and other metrics, each with a value for every label that this CP rank holds."""


class SideModel(MegatronModule):
    """Holds a side head's modules, and on earlier stages nothing. Megatron's reduction reads these attributes."""

    pre_process = share_embeddings_and_output_weights = False


class SideTraining:
    """Construction and `finish_step` are collective."""

    def __init__(
        self, config: Config, head: SideHead, model: SideModel, groups: ProcessGroupCollection, device: torch.device
    ) -> None:
        self._head, self._groups = head, groups
        self.model = with_gradient_buffers(model, groups)
        self.optimizer = Optimizer(config, self.model, device)
        frozen = frozen_parameters(config)
        self.learns = any((None, entry.parameter) not in frozen for entry in draft_table(config.architecture))
        self._sums: dict[str, Any] = {}
        self._labels = 0

    def start_step(self) -> None:
        self.optimizer.zero_gradients()
        self._sums, self._labels = {}, 0

    def forward_backward(self, policy: nn.Module, responses: Sequence[Response], hidden: Tensor, pack: Pack) -> None:
        """Also for a micro-batch without samples, since other ranks' tokens come to this one's experts."""
        values = self._head.per_label(policy, responses, hidden.detach(), pack)
        values["loss"].sum().backward()
        self._labels += len(values["loss"])
        for name, each in values.items():
            self._sums[name] = self._sums.get(name, 0) + each.detach().sum(dtype=torch.float64)

    def finish_step(self, schedule_steps: int, policy_stepped: bool) -> dict[str, float]:
        """The loss is the mean over the whole step's labels. The rate is the policy's, after `schedule_steps`."""
        sums = dict(zip(self._sums, torch.stack([*self._sums.values()]).tolist(), strict=True)) if self._sums else {}
        totals: Counter[str] = Counter()
        for share in from_all_ranks(sums | {"labels": self._labels} if self._groups.tp.rank() == 0 else {}):
            totals.update(share)
        labels = totals.pop("labels", 0)
        scale = self._head.loss_scale / max(labels, 1)
        norm = scale * float(self.optimizer.reduce_gradients())
        self.optimizer.resume_at(schedule_steps, self.optimizer.adam_steps)
        is_due = policy_stepped and labels > 0
        applied = is_due and self.optimizer.step(norm, scale)
        if is_due and not applied and dist.get_rank() == 0:
            logger.warning("The %s head's gradient is not finite, so only the policy takes this step", self._head.name)
        metrics = {name: total / max(labels, 1) for name, total in totals.items()}
        metrics |= {"grad_norm": norm, "skipped": int(not applied)}
        return {f"{self._head.name}_{name}": value for name, value in metrics.items()}
