"""The gated RMS norm that follows the selective scan. Unlike the delta rule's, its gate comes first."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.backend import accumulator_dtype, resolve_backend
from slimecp.ops.products import summed_gradient


def gated_group_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, backend: str = "auto") -> Tensor:
    """`y / rms(y) * weight` with `y = x * silu(gate)`, in fp32, for x and gate [T, G, D] and weight [G x D]."""
    if x.ndim != 3 or gate.shape != x.shape or weight.shape != (x.shape[1] * x.shape[2],):
        found = ", ".join(str(list(each.shape)) for each in (x, gate, weight))
        raise ValueError(f"expected x and gate [T, G, D] and weight [G x D], got {found}")
    if resolve_backend(backend, x.device) == "torch":
        return _GroupNorm.apply(x, gate, weight, eps, _norm_fwd, _norm_bwd)
    from slimecp.ops.kernels.group_norm import group_norm_bwd, group_norm_fwd

    return _GroupNorm.apply(x, gate, weight, eps, group_norm_fwd, group_norm_bwd)


class _GroupNorm(torch.autograd.Function):
    """A back end gives the weight's gradient as rows that add up to it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float, fwd: Callable, bwd: Callable) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.eps, ctx.bwd = eps, bwd
        return fwd(x, gate, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        d_x, d_gate, rows = ctx.bwd(d_out, x, gate, weight, ctx.eps)
        d_weight = summed_gradient(weight, rows, fused=ctx.bwd is not _norm_bwd) if ctx.needs_input_grad[2] else None
        return d_x, d_gate, d_weight, None, None, None


def _inverse_rms(y: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(y, dim=-1, keepdim=True).square_().div_(y.shape[-1]).add_(eps).rsqrt_()


def _norm_fwd(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    gated = F.silu(gate.to(accumulator_dtype(x))).mul_(x)
    return gated.mul_(_inverse_rms(gated, eps)).mul_(weight.view(x.shape[1:])).to(x.dtype)


def _norm_bwd(d_out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    z, gain = gate.to(accumulator_dtype(x)), weight.view(x.shape[1:]).to(accumulator_dtype(x))
    opening = F.silu(z)
    unit = opening * x
    unit *= (scale := _inverse_rms(unit, eps))
    product = unit * d_out
    d_weight = product.sum(0).view(1, -1)
    along = product.mul_(gain).mean(-1, keepdim=True)
    d_gated = unit.mul_(-along).addcmul_(d_out, gain).mul_(scale)
    d_gate = torch.ops.aten.silu_backward(torch.mul(d_gated, x, out=product), z)
    return d_gated.mul_(opening).to(x.dtype), d_gate.to(gate.dtype), d_weight
