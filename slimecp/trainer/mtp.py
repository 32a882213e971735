"""The MTP head's loss: the cross-entropy of each response token that is trained on, as the engines' draft sees it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.config import Config
from slimecp.losses.responses import Response
from slimecp.models.common import Pack
from slimecp.models.mtp import Mtp
from slimecp.trainer.heads import LanguageHead
from slimecp.trainer.image_rows import local_positions
from slimecp.trainer.inputs import local_inputs


class MtpHead:
    name = "mtp"

    def __init__(self, config: Config, groups: ProcessGroupCollection) -> None:
        self.loss_scale = config.mtp.mtp_loss_scaling_factor
        self._groups, self._language = groups, LanguageHead(config, groups)

    def attach(self, holder: Any) -> None:
        self._module = holder.mtp = Mtp(holder.config, self._groups)

    def per_label(
        self, policy: nn.Module, responses: Sequence[Response], hidden: Tensor, pack: Pack
    ) -> dict[str, Tensor]:
        inputs = local_inputs(responses, pack.layout, hidden.device, first_row=1)
        positions = local_positions(responses, pack.layout, hidden.device, lag=1)
        drafted = self._module(pack.embeddings, hidden, pack.layout, positions)
        output = self._language.output(policy, responses, drafted, inputs)
        head = replace(output.head, weight=output.head.weight.detach(), temperature=1.0)
        log_probs, is_best = head.score_and_rank(output.hidden[inputs.rows], inputs.targets)
        if inputs.picks is not None:
            log_probs, is_best = log_probs[inputs.picks], is_best[inputs.picks]
        return {"loss": -log_probs, "1_loss": -log_probs.detach(), "accuracy": is_best}
