"""Causal attention whose keys and values are expanded from one narrow latent for each token.

Only latents are saved, and only they and their gradients travel between ranks. Each kernel call expands the keys that
it needs and drops them, so a rank never holds more of them than it has tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.attention.calls import Call, Calls, plan_calls
from slimecp.ops.attention.choice import choose_kernel
from slimecp.ops.attention.window import Kernel, merge_into
from slimecp.ops.backend import accumulator_dtype
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.products import add_product
from slimecp.ops.replay import remembered


def latent_attention(
    q: Tensor, latent: Tensor, expansion: Tensor, layout: SequenceLayout, scale: float | None = None
) -> Tensor:
    """For q [T, H, N + R], latent [T, C + R] and expansion [H x (N + V), C]. The result is [T, H, V].

    `expansion` takes a latent's first C columns to each head's N columns of a key, and then its value. The latent's
    last R columns end the key of every head. Scores are multiplied by `scale`, by default (N + R)**-0.5.
    """
    shapes = f"{list(q.shape)}, {list(latent.shape)} and {list(expansion.shape)}"
    if (q.ndim, latent.ndim, expansion.ndim) != (3, 2, 2) or len(expansion) % q.shape[1]:
        raise ValueError(f"expected q [T, H, N + R], latent [T, C + R] and expansion [H x (N + V), C], got {shapes}")
    shared = latent.shape[1] - expansion.shape[1]
    if shared < 0 or not 0 <= q.shape[2] - shared < len(expansion) // q.shape[1]:
        raise ValueError(f"no keys as wide as the queries, with values beside them, come from {shapes}")
    if not q.dtype == latent.dtype == expansion.dtype:
        raise ValueError(f"the tensors must share a dtype, got {q.dtype}, {latent.dtype} and {expansion.dtype}")
    layout.check_tokens(q=q, latent=latent)
    return _LatentAttention.apply(q.contiguous(), latent.contiguous(), expansion, layout, scale)


class _Expansion:
    """From latents to keys and values, and their gradients back."""

    def __init__(self, q: Tensor, latent: Tensor, weight: Tensor) -> None:
        self.weight, self.heads, self.rank = weight, q.shape[1], weight.shape[1]
        self.own_size = q.shape[2] - (latent.shape[1] - self.rank)  # of a head's own part of its key
        self.value_size = len(weight) // self.heads - self.own_size

    def __call__(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        expanded = (latents[:, : self.rank] @ self.weight.T).unflatten(1, (self.heads, -1))
        shared = latents[:, None, self.rank :].expand(-1, self.heads, -1)
        return torch.cat([expanded[..., : self.own_size], shared], 2), expanded[..., self.own_size :]

    def backward(self, latents: Tensor, d_k: Tensor, d_v: Tensor, d_weight: Tensor | None) -> Tensor:
        """The latents' gradient. The weight's is added to `d_weight`."""
        d_expanded = torch.cat([d_k[..., : self.own_size], d_v], 2).flatten(1).to(latents.dtype)
        if d_weight is not None:
            add_product(d_weight, d_expanded.T, latents[:, : self.rank])
        return torch.cat([d_expanded @ self.weight, d_k[..., self.own_size :].sum(1)], 1)


class _LatentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, latent: Tensor, weight: Tensor, layout: SequenceLayout, scale: float | None
    ) -> Tensor:
        expand = _Expansion(q, latent, weight)
        kernel = choose_kernel(q, q, expand.value_size)
        calls = plan_calls(layout, q.device, scale, most_keys=layout.local_tokens)
        out, log_sum = remembered("attention", lambda: _attend(kernel, calls, q, latent, expand, layout))
        ctx.save_for_backward(q, latent, weight, out, log_sum)
        ctx.kernel, ctx.calls, ctx.layout = kernel, calls, layout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, d_weight = ctx.saved_tensors, None
        weight = saved[2]
        buffer = getattr(weight, "main_grad", None)  # Megatron's, in float32
        if ctx.needs_input_grad[2]:
            d_weight = torch.zeros_like(weight, dtype=accumulator_dtype(weight)) if buffer is None else buffer
        d_q, d_latent = _gradients(ctx.kernel, ctx.calls, d_out.contiguous(), saved, d_weight, ctx.layout)
        returned = d_weight.to(weight.dtype) if d_weight is not None and buffer is None else None
        return d_q, d_latent, returned, None, None


def _attend(
    kernel: Kernel, calls: Calls, q: Tensor, latent: Tensor, expand: _Expansion, layout: SequenceLayout
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as [T, H]."""
    arrival = layout.start_all_gather(latent)

    def attend(call: Call, latents: Tensor) -> tuple[Tensor, Tensor]:
        out, log_sum = kernel.forward(call.queries.take(q), *expand(call.keys.take(latents)), call.window)
        return out, log_sum.T

    def merge(some: list[Call], latents: Tensor) -> None:
        for call in some:
            part = attend(call, latents)
            rows = call.queries.take(out), call.queries.take(log_sum)
            merge_into(*rows, *part)
            call.queries.put_back(out, rows[0])
            call.queries.put_back(log_sum, rows[1])
            del part, rows  # before the next keys are expanded

    parts = (attend(call, latent) for call in calls.causal)
    out, log_sum = (side[0] if len(side) == 1 else torch.cat(side) for side in zip(*parts, strict=True))
    merge(calls.own, latent)
    merge(calls.remote, arrival())
    return out, log_sum


def _gradients(
    kernel: Kernel,
    calls: Calls,
    d_out: Tensor,
    saved: tuple[Tensor, ...],
    d_weight: Tensor | None,
    layout: SequenceLayout,
) -> tuple[Tensor, Tensor]:
    """Of the queries and of this rank's latents."""
    q, latent, weight, out, log_sum = saved
    arrival: Callable[[], Tensor] = layout.start_all_gather(latent)
    expand, d_q = _Expansion(q, latent, weight), torch.zeros_like(q)
    d_own = torch.zeros_like(latent, dtype=accumulator_dtype(latent))

    def add(call: Call, latents: Tensor, d_latents: Tensor) -> None:
        take, rows = call.queries.take, call.keys.take(latents)
        sums = take(log_sum).T.contiguous()
        d_part, d_k, d_v = kernel.backward(take(d_out), take(q), *expand(rows), take(out), sums, call.window)
        call.queries.add(d_q, d_part)
        del d_part
        call.keys.add(d_latents, expand.backward(rows, d_k, d_v, d_weight))

    # As in plain attention, one of the rank's own blocks hides the gathering, and the other the gradients' way back.
    add(calls.causal[0], latent, d_own)
    d_gathered = d_own.new_zeros(layout.cp_size * len(latent), latent.shape[1]) if layout.cp_size > 1 else d_own
    gathered = arrival()
    for call in calls.remote:
        add(call, gathered, d_gathered)
    del gathered, arrival
    scattered = layout.start_reduce_scatter(d_gathered)
    for call in calls.causal[1:] + calls.own:
        add(call, latent, d_own)
    if layout.cp_size > 1:
        d_own += scattered()
    return d_q, d_own.to(latent.dtype)
