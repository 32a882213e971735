"""What attention does to its queries and keys: each head's RMS norm, then the rotary embedding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.backend import accumulator_dtype, resolve_backend
from slimecp.ops.products import summed_gradient
from slimecp.ops.stream_norm import norm_bwd, norm_fwd


def norm_and_rotate(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    zero_centered: bool = False,
    backend: str = "auto",
) -> Tensor:
    """In fp32, for x [T, H, D], the norm's weight [D] or None for no norm, and cos and sin [T, 1, half].

    Channel m turns with m + half. Channels from 2 x half on pass through.
    """
    fits = x.ndim == cos.ndim == 3 and cos.shape == sin.shape and cos.shape[:2] == (x.shape[0], 1)
    if not fits or not 0 < 2 * cos.shape[2] <= x.shape[2] or (weight is not None and weight.shape != x.shape[2:]):
        found = ", ".join(str(list(each.shape)) for each in (x, weight, cos, sin) if each is not None)
        raise ValueError(f"expected x [T, H, D], weight [D], and cos and sin [T, 1, at most D / 2], got {found}")
    if resolve_backend(backend, x.device) == "torch":
        return _Rotary.apply(x, weight, cos, sin, eps, zero_centered, _rotary_fwd, _rotary_bwd)
    from slimecp.ops.kernels.rotary import rotary_bwd, rotary_fwd

    x, weight = x if x.stride(2) == 1 else x.contiguous(), None if weight is None else weight.contiguous()
    return _Rotary.apply(x, weight, cos.contiguous(), sin.contiguous(), eps, zero_centered, rotary_fwd, rotary_bwd)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, zero_centered: bool,
        fwd: Callable, bwd: Callable,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(x, weight, cos, sin)
        ctx.options, ctx.bwd = (eps, zero_centered), bwd
        return fwd(x, weight, cos, sin, eps, zero_centered)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        d_x, d_weights = ctx.bwd(d_out, x, weight, cos, sin, *ctx.options)
        fused = ctx.bwd is not _rotary_bwd
        return d_x, summed_gradient(weight, d_weights, fused) if ctx.needs_input_grad[1] else None, *[None] * 6


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _rotary_fwd(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, zero_centered: bool) -> Tensor:
    wide = x.to(accumulator_dtype(x))
    normed = wide if weight is None else norm_fwd(wide, None, weight, eps, zero_centered)[1]
    return _rotate(normed, cos, sin).to(x.dtype)


def _rotary_bwd(
    d_out: Tensor, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor | None]:
    d_normed = _rotate(d_out.to(accumulator_dtype(x)), cos, -sin)
    return (d_normed.to(x.dtype), None) if weight is None else norm_bwd(d_normed, None, x, weight, eps, zero_centered)
