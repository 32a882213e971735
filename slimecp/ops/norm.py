"""The gated RMS norm that follows the delta rule."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.backend import accumulator_dtype, resolve_backend


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, backend: str = "auto", activation: str = "silu"
) -> Tensor:
    """`x / rms(x) * weight * activation(gate)` in fp32, for x and gate [T, H, D] and weight [D]."""
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f"activation must be 'silu' or 'sigmoid', not {activation!r}")
    if x.ndim != 3 or gate.shape != x.shape or weight.shape != x.shape[2:]:
        raise ValueError(
            f"expected x and gate [T, H, D] and weight [D], got {list(x.shape)}, {list(gate.shape)}, "
            f"{list(weight.shape)}"
        )
    if resolve_backend(backend, x.device) == "torch":
        return _GatedNorm.apply(x, gate, weight, eps, activation == "silu", _norm_fwd, _norm_bwd)
    from slimecp.ops.kernels.norm import norm_bwd, norm_fwd

    return _GatedNorm.apply(x, gate, weight, eps, activation == "silu", norm_fwd, norm_bwd)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, fwd: Callable, bwd: Callable
    ) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.eps, ctx.silu, ctx.bwd = eps, silu, bwd
        return fwd(x, gate, weight, eps, silu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.bwd(d_out, *ctx.saved_tensors, ctx.eps, ctx.silu), None, None, None, None


def _normalise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.to(accumulator_dtype(x))
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return x * scale, scale


def _norm_fwd(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool) -> Tensor:
    unit, _ = _normalise(x, eps)
    return unit.mul_(weight).mul_((F.silu if silu else torch.sigmoid)(gate.to(unit.dtype))).to(x.dtype)


def _norm_bwd(
    d_out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    unit, scale = _normalise(x, eps)
    wide_gate = gate.to(unit.dtype)
    d_scaled = (F.silu if silu else torch.sigmoid)(wide_gate).mul_(d_out)
    product = d_scaled * unit
    d_weight = product.sum((0, 1))
    along = (product @ weight.to(unit.dtype)).div_(x.shape[-1]).unsqueeze(-1)
    d_x = d_scaled.mul_(weight).addcmul_(unit, along, value=-1).mul_(scale)
    d_opening, aten = unit.mul_(weight).mul_(d_out), torch.ops.aten
    d_gate = aten.silu_backward(d_opening, wide_gate) if silu else aten.sigmoid_backward(d_opening, wide_gate.sigmoid())
    return d_x.to(x.dtype), d_gate.to(gate.dtype), d_weight.to(weight.dtype)
