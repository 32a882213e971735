"""The elementwise gates of the blocks. Each works in fp32, rounds once, and saves only its inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.backend import accumulator_dtype, resolve_backend
from slimecp.ops.products import summed_gradient


def swiglu(projected: Tensor, scale: Tensor | None = None, backend: str = "auto") -> Tensor:
    """SiLU of the first half of `projected` [..., 2 D], times its second half, times each row's `scale` [...]."""
    if projected.shape[-1] % 2 or (scale is not None and scale.shape != projected.shape[:-1]):
        found = ", ".join(str(list(each.shape)) for each in (projected, scale) if each is not None)
        raise ValueError(f"expected projected [..., 2 D] and scale [...], got {found}")
    if resolve_backend(backend, projected.device) == "torch":
        return _Gated.apply(projected, scale, _swiglu_fwd, _swiglu_bwd)
    from slimecp.ops.kernels.gates import swiglu_bwd, swiglu_fwd

    return _Gated.apply(projected.contiguous(), None if scale is None else scale.contiguous(), swiglu_fwd, swiglu_bwd)


def squared_relu(projected: Tensor, scale: Tensor | None = None, backend: str = "auto") -> Tensor:
    """The square of ReLU of `projected` [..., D], times each row's `scale` [...]."""
    if scale is not None and scale.shape != projected.shape[:-1]:
        raise ValueError(f"expected projected [..., D] and scale [...], got {[*projected.shape]}, {[*scale.shape]}")
    if resolve_backend(backend, projected.device) == "torch":
        return _Gated.apply(projected, scale, _relu2_fwd, _relu2_bwd)
    from slimecp.ops.kernels.gates import relu2_bwd, relu2_fwd

    return _Gated.apply(projected.contiguous(), None if scale is None else scale.contiguous(), relu2_fwd, relu2_bwd)


def sigmoid_gate(x: Tensor, gate: Tensor, backend: str = "auto") -> Tensor:
    """`x * sigmoid(gate)`, both [T, H, D]."""
    if x.ndim != 3 or gate.shape != x.shape:
        raise ValueError(f"expected x and gate [T, H, D], got {list(x.shape)} and {list(gate.shape)}")
    if resolve_backend(backend, x.device) == "torch":
        return _Gated.apply(x, gate, _gate_fwd, _gate_bwd)
    from slimecp.ops.kernels.gates import gate_bwd, gate_fwd

    return _Gated.apply(x.contiguous(), _dense_last(gate), gate_fwd, gate_bwd)


def delta_gates(
    b: Tensor, a: Tensor, log_rates: Tensor, step_bias: Tensor, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The delta rule's log-decay `-exp(log_rates) softplus(a + step_bias)` in fp32, and its beta, `sigmoid(b)`.

    b and a are [T, H], and the two weights [H].
    """
    if b.ndim != 2 or a.shape != b.shape or not log_rates.shape == step_bias.shape == b.shape[1:]:
        found = ", ".join(str(list(each.shape)) for each in (b, a, log_rates, step_bias))
        raise ValueError(f"expected b and a [T, H], and log_rates and step_bias [H], got {found}")
    if resolve_backend(backend, b.device) == "torch":  # too small for what autograd saves to matter
        return -log_rates.exp() * F.softplus(a.to(accumulator_dtype(a)) + step_bias), b.sigmoid()
    return _DeltaGates.apply(_dense_last(b), _dense_last(a), log_rates.contiguous(), step_bias.contiguous())


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor | None, fwd: Callable, bwd: Callable) -> Tensor:
        ctx.save_for_backward(x, other)
        ctx.bwd = bwd
        return fwd(x, other)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.bwd(d_out, *ctx.saved_tensors), None, None


class _DeltaGates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        from slimecp.ops.kernels.gates import delta_gates_fwd

        ctx.save_for_backward(*inputs)
        return delta_gates_fwd(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_log_decay: Tensor, d_beta: Tensor) -> tuple[Tensor | None, ...]:
        from slimecp.ops.kernels.gates import delta_gates_bwd

        inputs = ctx.saved_tensors
        d_b, d_a, *rows = delta_gates_bwd(d_log_decay, d_beta, *inputs)
        weights = zip(inputs[2:], rows, ctx.needs_input_grad[2:], strict=True)
        return (
            d_b,
            d_a,
            *(summed_gradient(weight, parts, fused=True) if needed else None for weight, parts, needed in weights),
        )


def _dense_last(x: Tensor) -> Tensor:
    """A slice of a fused projection is not copied."""
    return x if x.stride(-1) == 1 else x.contiguous()


def _swiglu_fwd(x: Tensor, scale: Tensor | None) -> Tensor:
    z, linear = x.chunk(2, -1)
    product = F.silu(z.to(accumulator_dtype(x))).mul_(linear)
    return (product if scale is None else product.mul_(scale.unsqueeze(-1))).to(x.dtype)


def _swiglu_bwd(d_out: Tensor, x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    (z, linear), d_x, d_scale = x.chunk(2, -1), x.new_empty(x.shape), None
    z, d_out = z.to(accumulator_dtype(x)), d_out.to(accumulator_dtype(x))
    activated, (d_z, d_linear) = F.silu(z), d_x.chunk(2, -1)
    if scale is not None:
        d_scale, d_out = (activated * linear).mul_(d_out).sum(-1).to(scale.dtype), d_out * scale.unsqueeze(-1)
    d_linear.copy_(activated.mul_(d_out))
    d_z.copy_(torch.ops.aten.silu_backward(torch.mul(d_out, linear, out=activated), z))
    return d_x, d_scale


def _relu2_fwd(x: Tensor, scale: Tensor | None) -> Tensor:
    square = x.relu().to(accumulator_dtype(x)).square_()
    return (square if scale is None else square.mul_(scale.unsqueeze(-1))).to(x.dtype)


def _relu2_bwd(d_out: Tensor, x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    half = x.relu().to(accumulator_dtype(x)).mul_(d_out)
    if scale is None:
        return half.mul_(2).to(x.dtype), None
    d_scale = (half * x).sum(-1).to(scale.dtype)
    return half.mul_(2 * scale.unsqueeze(-1)).to(x.dtype), d_scale


def _gate_fwd(x: Tensor, gate: Tensor) -> Tensor:
    return gate.to(accumulator_dtype(x)).sigmoid().mul_(x).to(x.dtype)


def _gate_bwd(d_out: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    opening = gate.to(accumulator_dtype(x)).sigmoid()
    d_x = d_out * opening
    return d_x.to(x.dtype), opening.neg_().add_(1).mul_(d_x).mul_(x).to(gate.dtype)
