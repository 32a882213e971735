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
    *,
    start: int = 0,
    neighbours: bool = False,
) -> Tensor:
    """In fp32, for x [T, H, D], the norm's weight [D] or None for no norm, and cos and sin [T, 1, half].

    The 2 x half channels from `start` on are turned: each with the one half further, or as pairs of `neighbours`.
    """
    fits = x.ndim == cos.ndim == 3 and cos.shape == sin.shape and cos.shape[:2] == (x.shape[0], 1)
    fits = fits and (weight is None or weight.shape == x.shape[2:])
    if not fits or not 0 <= start < start + 2 * cos.shape[2] <= x.shape[2]:
        found = ", ".join(str(list(each.shape)) for each in (x, weight, cos, sin) if each is not None)
        raise ValueError(f"expected x [T, H, D], weight [D], and cos and sin [T, 1, at most D / 2], got {found}")
    options = eps, zero_centered, start, neighbours
    if resolve_backend(backend, x.device) == "torch":
        return _Rotary.apply(x, weight, cos, sin, options, _rotary_fwd, _rotary_bwd)
    from slimecp.ops.kernels.rotary import rotary_bwd, rotary_fwd

    x, weight = x if x.stride(2) == 1 else x.contiguous(), None if weight is None else weight.contiguous()
    return _Rotary.apply(x, weight, cos.contiguous(), sin.contiguous(), options, rotary_fwd, rotary_bwd)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, options: tuple[Any, ...],
        fwd: Callable, bwd: Callable,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(None if weight is None else x, weight, cos, sin)  # only the norm's gradient reads x
        ctx.options, ctx.bwd = options, bwd
        return fwd(x, weight, cos, sin, *options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        if x is None:
            x = d_out = d_out.contiguous()
        d_x, d_weights = ctx.bwd(d_out, x, weight, cos, sin, *ctx.options)
        fused = ctx.bwd is not _rotary_bwd
        return d_x, summed_gradient(weight, d_weights, fused) if ctx.needs_input_grad[1] else None, *[None] * 5


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, start: int, neighbours: bool) -> Tensor:
    size = 2 * cos.shape[-1]
    before, turning, after = x.split([start, size, x.shape[-1] - start - size], -1)
    first, second = (turning[..., 0::2], turning[..., 1::2]) if neighbours else turning.chunk(2, -1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([before, *([torch.stack(turned, -1).flatten(-2)] if neighbours else turned), after], -1)


def _rotary_fwd(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, zero_centered: bool, start: int,
    neighbours: bool,
) -> Tensor:  # fmt: skip
    wide = x.to(accumulator_dtype(x))
    normed = wide if weight is None else norm_fwd(wide, None, weight, eps, zero_centered)[1]
    return _rotate(normed, cos, sin, start, neighbours).to(x.dtype)


def _rotary_bwd(
    d_out: Tensor, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, zero_centered: bool,
    start: int, neighbours: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    d_normed = _rotate(d_out.to(accumulator_dtype(x)), cos, -sin, start, neighbours)
    return (d_normed.to(x.dtype), None) if weight is None else norm_bwd(d_normed, None, x, weight, eps, zero_centered)
