"""Full causal attention, packed and context-parallel.

Keys and values are small, so each rank gathers them, attends from its own blocks, and drops them. Backward gathers
them again and reduce-scatters their gradients.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.attention.choice import choose_kernel
from slimecp.ops.attention.window import Window, block_windows
from slimecp.ops.backend import accumulator_dtype
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.replay import remembered


def causal_attention(q: Tensor, k: Tensor, v: Tensor, layout: SequenceLayout) -> Tensor:
    """Softmax attention within each sample, scaled by D**-0.5, for q [T, H, D] and k, v [T, Hkv, D]."""
    if not (q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2]):
        raise ValueError(
            f"expected q [T, H, D] and k, v [T, Hkv, D], got {list(q.shape)}, {list(k.shape)}, {list(v.shape)}"
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot be shared evenly among {k.shape[1]} key-value heads")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    layout.check_tokens(q=q, k=k)
    return _Attention.apply(*(x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v)), layout)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: SequenceLayout) -> Tensor:
        kernel = choose_kernel(q, k)

        def attend() -> tuple[Tensor, tuple[Tensor, ...]]:
            keys, values = _whole_stream(k, v, layout)
            parts = (
                kernel.forward(q[w.queries], keys[w.keys], values[w.keys], w) for w in block_windows(layout, q.device)
            )
            outs, log_sums = zip(*parts, strict=True)
            return outs[0] if len(outs) == 1 else torch.cat(outs), log_sums

        out, log_sums = remembered("attention", attend)
        ctx.save_for_backward(q, k, v, out, *log_sums)
        ctx.kernel, ctx.layout = kernel, layout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *log_sums = ctx.saved_tensors
        layout, d_out = ctx.layout, d_out.contiguous()
        keys, values = _whole_stream(k, v, layout)
        results = (
            (w, ctx.kernel.backward(d_out[w.queries], q[w.queries], keys[w.keys], values[w.keys], out[w.queries], s, w))
            for w, s in zip(block_windows(layout, q.device), log_sums, strict=True)
        )
        if layout.cp_size == 1:
            return *next(results)[1], None
        d_q = q.new_empty(q.shape)
        d_gathered = k.new_zeros(len(keys), 2, *k.shape[1:], dtype=accumulator_dtype(k))
        for window, grads in results:
            d_q[window.queries] = grads[0]
            _add_to_blocks(layout.stream_blocks(d_gathered), window, *grads[1:])
            del grads  # or they would live through the next block's kernel
        return d_q, *layout.reduce_scatter(d_gathered).to(k.dtype).unbind(1), None


def _whole_stream(k: Tensor, v: Tensor, layout: SequenceLayout) -> tuple[Tensor, ...]:
    if layout.cp_size == 1:
        return k, v
    return torch.cat(layout.stream_blocks(layout.all_gather(torch.stack([k, v], dim=1)))).unbind(1)


def _add_to_blocks(blocks: list[Tensor], window: Window, d_k: Tensor, d_v: Tensor) -> None:
    size, first = len(blocks[0]), window.keys.start
    for index in range(first // size, window.keys.stop // size):
        start = max(first, index * size)
        for part, grad in enumerate((d_k, d_v)):
            blocks[index][start - index * size :, part].add_(grad[start - first : (index + 1) * size - first])
