"""An RMS norm over columns that the TP ranks share between them. Only one sum for each token crosses the ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from slimecp.models.common import MegatronConfig, marked, new_parameter


class SpanningNorm(nn.Module):
    def __init__(self, config: MegatronConfig, group: dist.ProcessGroup, size: int) -> None:
        super().__init__()
        self.eps, self.group = config.layernorm_epsilon, group
        self.weight = marked(new_parameter(size // group.size(), dtype=config.params_dtype), tensor_model_parallel=True)

    def forward(self, x: Tensor) -> Tensor:
        """x is [T, this rank's columns]."""
        return _Norm.apply(x, self.weight, self.eps, self.group)


class _Norm(torch.autograd.Function):
    """It works in float32, and saves nothing of that width."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, group: dist.ProcessGroup) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).square_()
        scale = _mean_over_ranks(squares, x, group).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        ctx.group = group
        return (x * scale).mul_(weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        unit, gain = x * scale, weight.float()
        product = d_out * unit
        along = _mean_over_ranks((product @ gain)[:, None], x, ctx.group)
        d_weight = product.sum(0).to(weight.dtype)
        del product
        return unit.mul_(-along).addcmul_(d_out, gain).mul_(scale).to(x.dtype), d_weight, None, None


def _mean_over_ranks(sums: Tensor, x: Tensor, group: dist.ProcessGroup) -> Tensor:
    if group.size() > 1:
        dist.all_reduce(sums, group=group)
    return sums.div_(x.shape[1] * group.size())
