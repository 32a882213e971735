"""The rotation and scaling that RetNet applies to its queries and keys, in one pass each way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.backend import accumulator_dtype, resolve_backend


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor, backend: str = "auto") -> Tensor:
    """Turn each adjacent pair of x [T, H, D] by the angles [T, D / 2], and scale by [T, H]. Only x gets a gradient."""
    if x.ndim != 3 or x.shape[2] % 2 or not cos.shape == sin.shape == (len(x), x.shape[2] // 2):
        shapes = f"{list(x.shape)}, {list(cos.shape)} and {list(sin.shape)}"
        raise ValueError(f"expected x [T, H, D] with an even D, and cos and sin [T, D / 2], got {shapes}")
    scale = scale.expand(x.shape[:2])
    if resolve_backend(backend, x.device) == "torch":
        return _Rotation.apply(x, cos, sin, scale, _rotate)
    from slimecp.ops.kernels.rotation import rotate

    return _Rotation.apply(x, cos, sin, scale, rotate)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor, rotate: Callable) -> Tensor:
        ctx.save_for_backward(cos, sin, scale)
        ctx.rotate = rotate
        return rotate(x, cos, sin, scale, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.rotate(d_out, *ctx.saved_tensors, -1), None, None, None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor, direction: int) -> Tensor:
    wide = x.new_empty(x.shape, dtype=accumulator_dtype(x))
    torch.mul(x, scale[..., None].to(wide.dtype), out=wide)
    torch.view_as_complex(wide.unflatten(2, (-1, 2))).mul_(torch.complex(cos, direction * sin)[:, None])
    return wide.to(x.dtype)
