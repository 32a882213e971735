"""slime's design, for memory traces: each rank runs a whole GDN layer over the whole context, and holds its logits.

The rest is ours: kernels, attention, optimizer, and a loss that keeps one copy of the log-softmax and no entropy.
So this understates what slime itself needs.
"""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from slimecp import blocks
from slimecp.losses.head import Head
from slimecp.models import layer
from slimecp.models.common import MegatronConfig, Pack
from slimecp.models.gated_delta_net import GatedDeltaNet
from slimecp.ops import SequenceLayout


class ReplicatedDeltaNet(GatedDeltaNet):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.GatedDeltaNet) -> None:
        unsplit, alone = copy.copy(config), copy.copy(groups)
        unsplit.sequence_parallel, alone.tp = False, dist.new_group([dist.get_rank()])
        super().__init__(unsplit, alone, spec)
        self.token_group = groups.tp if config.sequence_parallel else alone.tp

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        local = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.token_group)
        whole = Pack(layout=SequenceLayout(pack.layout.seq_lens))
        output = pack.layout.shard(super().forward(pack.layout.gather(local), whole))
        return tensor_parallel.scatter_to_sequence_parallel_region(output, self.token_group)


def _score_from_logits(head: Head, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = (hidden @ head.weight.T).float()
    log_probs = logits.log_softmax(1).gather(1, targets[:, None] % len(head.weight))[:, 0]
    return log_probs, torch.zeros_like(log_probs)


def install() -> None:
    mock.patch.dict(layer.MODULES, {blocks.GatedDeltaNet: ReplicatedDeltaNet}).start()
    mock.patch.object(Head, "score", _score_from_logits).start()
