"""The mixture-of-experts block. With no capacity and no balancing loss, padding cannot affect a real token."""

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import MegatronConfig, Pack, whole_linear
from slimecp.models.dispatch import Route
from slimecp.models.experts import GroupedExperts
from slimecp.models.mlp import FUSED, Mlp
from slimecp.models.router import ROUTERS, token_wise_weight
from slimecp.ops import KernelCheck
from slimecp.ops.replay import remembered


class Moe(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.Moe) -> None:
        super().__init__()
        self.shape, self.expert_group = spec.shape, groups.ep
        self.router = ROUTERS[type(spec.router)](config, spec)
        self.experts = GroupedExperts(spec.shape.experts // groups.ep.size(), config, spec.activation, spec.routed_size)
        self.is_latent = bool(spec.latent_size)
        if self.is_latent:
            self.fc1_latent_proj = whole_linear(config, spec.routed_size, "latent_in")
            self.fc2_latent_proj = whole_linear(config, spec.hidden_size, "latent_out", spec.routed_size)
        self.shared_experts = spec.shared and (_GatedMlp if spec.gates_shared else Mlp)(config, groups, spec.shared)

    @staticmethod
    def check_kernels(spec: blocks.Moe, shape: blocks.Architecture, tp: int, check: KernelCheck) -> None:
        (activate, name), projected = FUSED[spec.activation], check.normal(check.rows, spec.projected_size)
        scale = check.normal(check.rows, dtype=torch.float32)
        check.compare(f"experts' {name}", activate, projected=projected, scale=scale)
        if spec.shared:
            Mlp.check_kernels(spec.shared, shape, tp, check)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        """hidden is [T, 1, H], or its share of T under sequence parallelism."""
        tokens = hidden.squeeze(1)
        logits = self.router(tokens)

        def routing() -> tuple[Tensor, Route]:
            choice = self._choose(logits.detach(), pack)
            return choice, Route.of(choice, self.shape.experts, self.expert_group)

        choice, route = remembered("routing", routing)
        if self.is_latent:
            tokens = self.fc1_latent_proj(tokens)[0]
        rows, weights = route.dispatch(tokens, self.router.weigh(logits, choice))
        rows = self.experts(rows, route.counts, weights)[0]
        routed = route.combine(rows).unsqueeze(1)
        del rows  # top-k times the size of the stream
        if self.is_latent:
            routed = self.fc2_latent_proj(routed)[0]
        return routed + self.shared_experts(hidden, pack) if self.shared_experts else routed

    def _choose(self, logits: Tensor, pack: Pack) -> Tensor:
        """Each token's experts, [T, k]."""
        own = self.router.choose(logits)
        return pack.choose_experts(self, own) if pack.choose_experts else own


class _GatedMlp(Mlp):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.Mlp) -> None:
        super().__init__(config, groups, spec)
        self.gate_weight = token_wise_weight(config, 1)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        return super().forward(hidden, pack) * F.linear(hidden, self.gate_weight).sigmoid()
