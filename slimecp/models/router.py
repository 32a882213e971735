"""Routers: each gives a token's logits, the experts that it would choose by them, and the weights of any choice."""

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.moe_utils import router_gating_linear
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import MegatronConfig, marked, new_parameter


class Router(nn.Module):
    def __init__(self, config: MegatronConfig, spec: blocks.Moe) -> None:
        super().__init__()
        self.top_k, self.weight = spec.shape.top_k, token_wise_weight(config, spec.shape.experts)

    def forward(self, tokens: Tensor) -> Tensor:
        """[T, experts], in float32."""
        return router_gating_linear(tokens, self.weight, None, torch.float32)

    def choose(self, logits: Tensor) -> Tensor:
        """Each token's experts, [T, k]."""
        return logits.topk(self.top_k).indices

    def weigh(self, logits: Tensor, choice: Tensor) -> Tensor:
        """[T, k]. Under routing replay the choice is not the router's own."""
        raise NotImplementedError


class SoftmaxRouter(Router):
    def __init__(self, config: MegatronConfig, spec: blocks.Moe) -> None:
        super().__init__(config, spec)
        self.normalized = spec.router == blocks.SoftmaxRouter(normalized=True)

    def weigh(self, logits: Tensor, choice: Tensor) -> Tensor:
        # A softmax over the chosen experts equals the full softmax, renormalised.
        return logits.gather(1, choice).softmax(1) if self.normalized else logits.softmax(1).gather(1, choice)


class SigmoidRouter(Router):
    def __init__(self, config: MegatronConfig, spec: blocks.Moe) -> None:
        super().__init__(config, spec)
        assert isinstance(spec.router, blocks.SigmoidRouter)
        self.spec = spec.router
        self.expert_bias = new_parameter(spec.shape.experts, dtype=torch.float32).requires_grad_(False)

    def choose(self, logits: Tensor) -> Tensor:
        spec, scores = self.spec, logits.sigmoid().add_(self.expert_bias)
        if spec.chosen_groups < spec.groups:
            by_group = scores.unflatten(1, (spec.groups, -1))
            best = by_group.topk(2).values.sum(2).topk(spec.chosen_groups).indices
            passed_over = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(1, best, False)
            by_group.masked_fill_(passed_over[..., None], -torch.inf)
        return scores.topk(self.top_k).indices

    def weigh(self, logits: Tensor, choice: Tensor) -> Tensor:
        chosen = logits.gather(1, choice)
        # Each sigmoid's share of their sum, in a form that has no 0 / 0 when all of them underflow.
        return self.spec.scale * (F.logsigmoid(chosen).softmax(1) if self.spec.normalized else chosen.sigmoid())


ROUTERS: dict[type[blocks.Router], type[Router]] = {
    blocks.SoftmaxRouter: SoftmaxRouter,
    blocks.SigmoidRouter: SigmoidRouter,
}


def token_wise_weight(config: MegatronConfig, rows: int) -> nn.Parameter:
    """Whole on every TP rank, each of which has the gradient of its own tokens."""
    weight = new_parameter(rows, config.hidden_size, dtype=config.params_dtype)
    return marked(weight, sum_gradients_across_tp_domain=config.sequence_parallel)
