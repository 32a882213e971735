"""Full causal attention, packed and context-parallel.

Keys and values are small, so each rank gathers them, attends from its own blocks, and drops them. Backward gathers
them again and reduce-scatters their gradients. Attention over the rank's own keys runs while they travel, and the
parts are merged by their log-sum-exp.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.attention.calls import Call, Calls, plan_calls
from slimecp.ops.attention.choice import choose_kernel
from slimecp.ops.attention.window import Gradients, Kernel, merge_into
from slimecp.ops.backend import accumulator_dtype
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.replay import remembered


def causal_attention(q: Tensor, k: Tensor, v: Tensor, layout: SequenceLayout, scale: float | None = None) -> Tensor:
    """Softmax attention within each sample, for q [T, H, D], k [T, Hkv, D] and v [T, Hkv, Dv].

    Scores are multiplied by `scale`, by default D**-0.5. Where Dv is not D, it costs what the larger one would.
    """
    if not (q.ndim == k.ndim == v.ndim == 3 and k.shape[:2] == v.shape[:2] and q.shape[2] == k.shape[2]):
        raise ValueError(
            f"expected q [T, H, D], k [T, Hkv, D] and v [T, Hkv, Dv], got {list(q.shape)}, {list(k.shape)}, "
            f"{list(v.shape)}"
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot be shared evenly among {k.shape[1]} key-value heads")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    layout.check_tokens(q=q, k=k)
    if (size := k.shape[2]) != (value_size := v.shape[2]):  # most kernels take one size, and zeros change no score
        q, k, v = (F.pad(x, (0, more)) if (more := max(size, value_size) - x.shape[2]) else x for x in (q, k, v))
        return causal_attention(q, k, v, layout, size**-0.5 if scale is None else scale)[..., :value_size]
    return _Attention.apply(*(x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v)), layout, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: SequenceLayout, scale: float | None) -> Tensor:
        kernel, calls = choose_kernel(q, k), plan_calls(layout, q.device, scale)
        out, log_sum = remembered("attention", lambda: _attend(kernel, calls, q, k, v, layout))
        ctx.save_for_backward(q, k, v, out, log_sum)
        ctx.kernel, ctx.calls, ctx.layout = kernel, calls, layout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx.kernel, ctx.calls, d_out.contiguous(), ctx.saved_tensors, ctx.layout), None, None


def _attend(
    kernel: Kernel, calls: Calls, q: Tensor, k: Tensor, v: Tensor, layout: SequenceLayout
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as [T, H]."""
    arrival = _start_gather(k, v, calls, layout)

    def attend(call: Call, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        out, log_sum = kernel.forward(call.queries.take(q), keys, values, call.window)
        return out, log_sum.T

    def merge(call: Call, *kv: Tensor) -> None:
        part = attend(call, *kv)
        rows = call.queries.take(out), call.queries.take(log_sum)
        merge_into(*rows, *part)
        call.queries.put_back(out, rows[0])
        call.queries.put_back(log_sum, rows[1])

    parts = (attend(call, call.keys.take(k), call.keys.take(v)) for call in calls.causal)
    out, log_sum = (side[0] if len(side) == 1 else torch.cat(side) for side in zip(*parts, strict=True))
    for call in calls.own:
        merge(call, call.keys.take(k), call.keys.take(v))
    arrived = arrival()
    for call in calls.remote:
        merge(call, *arrived.pop(0).unbind(1))
    return out, log_sum


def _gradients(
    kernel: Kernel, calls: Calls, d_out: Tensor, saved: tuple[Tensor, ...], layout: SequenceLayout
) -> Gradients:
    """Given the merged output and log-sum-exp, each call yields exactly its keys' share of the gradients."""
    q, k, v, out, log_sum = saved
    if len(calls.causal) == 1 and not calls.own:
        return kernel.backward(d_out, q, k, v, out, log_sum.T.contiguous(), calls.causal[0].window)
    arrival = _start_gather(k, v, calls, layout)
    d_q, d_own = q.new_zeros(q.shape), k.new_zeros(len(k), 2, *k.shape[1:], dtype=accumulator_dtype(k))

    def add(call: Call, d_kv: Tensor, keys: Tensor, values: Tensor) -> None:
        take = call.queries.take
        grads = kernel.backward(
            take(d_out), take(q), keys, values, take(out), take(log_sum).T.contiguous(), call.window
        )
        call.queries.add(d_q, grads[0])
        call.keys.add(d_kv[:, 0], grads[1])
        call.keys.add(d_kv[:, 1], grads[2])

    def add_own(own: list[Call]) -> None:
        for call in own:
            add(call, d_own, call.keys.take(k), call.keys.take(v))

    # The gradients travel in fp32 and take twice as long as the keys, so they get the dearer block to hide behind.
    add_own(calls.causal[:1])
    arrived = arrival()
    d_gathered = d_own.new_zeros(layout.cp_size * len(k), *d_own.shape[1:]) if layout.cp_size > 1 else d_own
    for call in calls.remote:
        add(call, d_gathered, *arrived.pop(0).unbind(1))
    scattered = layout.start_reduce_scatter(d_gathered)
    add_own(calls.causal[1:] + calls.own)
    if layout.cp_size > 1:
        d_own += scattered()
    d_k, d_v = d_own.to(k.dtype).unbind(1)
    return d_q, d_k, d_v


def _start_gather(k: Tensor, v: Tensor, calls: Calls, layout: SequenceLayout) -> Callable[[], list[Tensor]]:
    """Call the result, once, for each remote call's keys and values as [keys, 2, Hkv, D]. The rest is then dropped."""
    if layout.cp_size == 1:
        return list
    pending = [layout.start_all_gather(torch.stack([k, v], dim=1))]

    def finish() -> list[Tensor]:
        gathered = pending.pop()()
        return [torch.cat([gathered[rows] for rows in call.keys.slices]) for call in calls.remote]

    return finish
