"""Megatron's mixture-of-experts layer, with experts that need no Transformer Engine."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn

from slimecp.models.common import ModelConfig, marked, new_parameter


class GroupedExperts(nn.Module):
    """This rank's experts, as one grouped matrix product per projection."""

    def __init__(self, local_experts: int, config: ModelConfig, **_: Any) -> None:
        super().__init__()
        hidden, size, dtype = config.hidden_size, config.moe_ffn_hidden_size, config.params_dtype
        # allreduce=False sums the gradient over the ranks that hold the same experts, not over DP x CP.
        self.gate_up_proj = marked(new_parameter(local_experts, 2 * size, hidden, dtype=dtype), allreduce=False)
        self.down_proj = marked(new_parameter(local_experts, hidden, size, dtype=dtype), allreduce=False)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """tokens is [N, H], sorted by expert; weights is [N], each token's routing weight."""
        ends = tokens_per_expert.cumsum(0).to(tokens.device, torch.int32, non_blocking=True)
        gate_up = F.grouped_mm(tokens, self.gate_up_proj.transpose(1, 2), offs=ends)
        activations = weighted_bias_swiglu_impl(gate_up, None, weights[:, None])  # saves only its inputs
        return F.grouped_mm(activations, self.down_proj.transpose(1, 2), offs=ends), None


def moe_layer(config: ModelConfig, groups: ProcessGroupCollection, layer_number: int, mlp: MLPSubmodules) -> MoELayer:
    """Routing is per token, with no capacity and no balancing loss, so padding cannot affect a real token."""
    submodules = MoESubmodules(experts=GroupedExperts, shared_experts=partial(SharedExpertMLP, submodules=mlp))
    return MoELayer(config, submodules, layer_number=layer_number, pg_collection=groups)
