"""The mixture-of-experts block. With no capacity and no balancing loss, padding cannot affect a real token."""

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_utils import router_gating_linear
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import MegatronConfig, Pack, marked, new_parameter
from slimecp.models.dispatch import Route
from slimecp.models.experts import GroupedExperts
from slimecp.models.mlp import Mlp
from slimecp.ops.replay import remembered


class Moe(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.Moe) -> None:
        super().__init__()
        self.shape, self.expert_group = spec.shape, groups.ep
        self.router = _Router(config, spec.shape.experts)
        self.experts = GroupedExperts(spec.shape.experts // groups.ep.size(), config)
        self.shared_experts = spec.shared and _SharedExpert(config, groups, spec.shared)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        """hidden is [T, 1, H], or its share of T under sequence parallelism."""
        tokens = hidden.squeeze(1)
        logits = self.router(tokens)

        def routing() -> tuple[Tensor, Route]:
            choice = self._choose(logits.detach(), pack)
            return choice, Route.of(choice, self.shape.experts, self.expert_group)

        choice, route = remembered("routing", routing)
        # A softmax over the chosen experts equals the full softmax, renormalised.
        normalized = self.shape.normalize_top_k
        weights = logits.gather(1, choice).softmax(1) if normalized else logits.softmax(1).gather(1, choice)
        rows, weights = route.dispatch(tokens, weights)
        rows = self.experts(rows, route.counts, weights)[0]
        routed = route.combine(rows).unsqueeze(1)
        del rows  # top-k times the size of the stream
        return routed + self.shared_experts(hidden, pack) if self.shared_experts else routed

    def _choose(self, logits: Tensor, pack: Pack) -> Tensor:
        """Each token's experts, [T, k]."""
        own = logits.topk(self.shape.top_k).indices
        return pack.choose_experts(self, own) if pack.choose_experts else own


class _Router(nn.Module):
    def __init__(self, config: MegatronConfig, experts: int) -> None:
        super().__init__()
        self.weight = _token_wise_weight(config, experts)

    def forward(self, tokens: Tensor) -> Tensor:
        return router_gating_linear(tokens, self.weight, None, torch.float32)


class _SharedExpert(Mlp):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.Mlp) -> None:
        super().__init__(config, groups, spec)
        self.gate_weight = _token_wise_weight(config, 1)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        return super().forward(hidden, pack) * F.linear(hidden, self.gate_weight).sigmoid()


def _token_wise_weight(config: MegatronConfig, rows: int) -> nn.Parameter:
    """Whole on every TP rank, each of which has the gradient of its own tokens."""
    weight = new_parameter(rows, config.hidden_size, dtype=config.params_dtype)
    return marked(weight, sum_gradients_across_tp_domain=config.sequence_parallel)
