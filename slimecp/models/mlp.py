"""The gated feed-forward block, with its width split over TP."""

from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import ModelConfig, Pack, column_linear, row_linear


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig, groups: ProcessGroupCollection, spec: blocks.Mlp) -> None:
        super().__init__()
        self.linear_fc1 = column_linear(config, groups, 2 * spec.size, result="mlp_in")
        self.linear_fc2 = row_linear(config, groups, spec.size, result="mlp_out")

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        return self.linear_fc2(bias_swiglu_impl(self.linear_fc1(hidden)[0], None))[0]
