"""This rank's experts, as one grouped matrix product per projection."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from slimecp.models.common import MegatronConfig, marked, new_parameter
from slimecp.models.mlp import FUSED
from slimecp.ops.replay import is_unread, remembered, unread_result


class GroupedExperts(nn.Module):
    def __init__(
        self, local_experts: int, config: MegatronConfig, activation: str = "silu", width: int | None = None
    ) -> None:
        """`width` is that of narrowed tokens. Without a gate, `gate_up_proj` has only its second half."""
        super().__init__()
        hidden, size, dtype = width or config.hidden_size, config.moe_ffn_hidden_size, config.params_dtype
        projected, self.activate = size if activation == "relu2" else 2 * size, FUSED[activation][0]
        # allreduce=False sums the gradient over the ranks that hold the same experts, not over DP x CP.
        self.gate_up_proj = marked(new_parameter(local_experts, projected, hidden, dtype=dtype), allreduce=False)
        self.down_proj = marked(new_parameter(local_experts, hidden, size, dtype=dtype), allreduce=False)
        self.backend = config.gdn_backend
        self.adapters = nn.ModuleDict()  # LoRA's, by the name of the parameter

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """tokens is [N, H], sorted by expert; weights is [N], each token's routing weight."""
        counts = tokens_per_expert.to(tokens.device, non_blocking=True)
        gate_up = self._project(tokens, "gate_up_proj", counts, "experts_in")
        # Weighted here and not at the end, so that no gradient needs the experts' outputs.
        activations = self.activate(gate_up, weights, self.backend)
        return self._project(activations, "down_proj", counts, "experts_out"), None

    def _project(self, rows: Tensor, name: str, counts: Tensor, result: str) -> Tensor:
        out = grouped_product(rows, getattr(self, name), counts, result)
        return self.adapters[name](rows, out, counts) if name in self.adapters else out


def grouped_product(rows: Tensor, weight: Tensor, counts: Tensor, result: str = "") -> Tensor:
    """Each expert's rows times the transpose of its matrix. `result` names them for recomputation."""
    return _GroupedProduct.apply(rows, weight, counts, result)


class _GroupedProduct(torch.autograd.Function):
    """A GPU's kernel is never given an empty matrix, and what it leaves for an expert without tokens is not trusted."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, counts: Tensor, result: str) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight, counts)
        if is_unread(result):
            return unread_result(rows, len(rows), weight.shape[1])
        return remembered(result, lambda: _product(rows, weight.mT, counts))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight, counts), d_out = ctx.saved_tensors, d_out.contiguous()
        d_weight = None
        if rows is not None:
            d_weight = F.grouped_mm(d_out.T, rows, offs=_ends(counts)) if len(rows) else torch.empty_like(weight)
            d_weight.masked_fill_((counts == 0)[:, None, None], 0)
        return _product(d_out, weight, counts), d_weight, None, None


def _product(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return F.grouped_mm(rows, matrices, offs=_ends(counts)) if len(rows) else rows.new_empty(0, matrices.shape[2])


def _ends(counts: Tensor) -> Tensor:
    return counts.cumsum(0, dtype=torch.int32)
