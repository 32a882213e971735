"""The RMS norm of the residual stream, with the sum that comes before it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.backend import accumulator_dtype, resolve_backend
from slimecp.ops.products import summed_gradient


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False, backend: str = "auto") -> Tensor:
    """`x / rms(x) * gain` in fp32, for x [..., D] and weight [D]. A zero-centred weight's gain is `1 + weight`."""
    return add_rms_norm(x, None, weight, eps, zero_centered, backend)[1]


def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, zero_centered: bool = False, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """`x + update`, and its `rms_norm`. Even with no update, go on with the first: its gradient joins in one pass."""
    if weight.shape != x.shape[-1:] or (update is not None and (update.shape, update.dtype) != (x.shape, x.dtype)):
        found = ", ".join(f"{list(each.shape)} {each.dtype}" for each in (x, update, weight) if each is not None)
        raise ValueError(f"expected x and update [..., D] of one dtype and weight [D], got {found}")
    if resolve_backend(backend, x.device) == "torch":
        return _Norm.apply(x, update, weight, eps, zero_centered, norm_fwd, norm_bwd)
    from slimecp.ops.kernels import stream_norm as fused

    x, update = x.contiguous(), None if update is None else update.contiguous()
    return _Norm.apply(x, update, weight.contiguous(), eps, zero_centered, fused.norm_fwd, fused.norm_bwd)


class _Norm(torch.autograd.Function):
    """Saves only the sum. A back end gives the weight's gradient as rows that add up to it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, zero_centered: bool,
        fwd: Callable, bwd: Callable,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        total, out = fwd(x, update, weight, eps, zero_centered)
        ctx.save_for_backward(total, weight)
        ctx.options, ctx.bwd = (eps, zero_centered), bwd
        ctx.set_materialize_grads(False)
        return total, out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor | None, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        (total, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        d_weight = None
        if d_out is not None:
            d_total = None if d_total is None else d_total.contiguous()
            d_total, d_weights = ctx.bwd(d_out.contiguous(), d_total, total, weight, *ctx.options)
            d_weight = summed_gradient(weight, d_weights, fused=ctx.bwd is not norm_bwd) if needs[2] else None
        return d_total, d_total if needs[1] else None, d_weight, None, None, None, None


def _gain(weight: Tensor, zero_centered: bool, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) + 1 if zero_centered else weight.to(dtype)


def norm_fwd(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    total, wide = x if update is None else x + update, accumulator_dtype(x)
    return total, F.rms_norm(total.to(wide), weight.shape, _gain(weight, zero_centered, wide), eps).to(x.dtype)


def norm_bwd(
    d_out: Tensor, d_total: Tensor | None, x: Tensor, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    wide = accumulator_dtype(x)
    gain, scale = _gain(weight, zero_centered, wide), (x.to(wide).square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = x * scale
    product = d_out * unit
    along = (product @ gain).div_(len(gain)).unsqueeze(-1)
    d_x = (d_out * gain).addcmul_(unit, along, value=-1).mul_(scale)
    return (d_x if d_total is None else d_x.add_(d_total)).to(x.dtype), product.reshape(-1, len(gain))
