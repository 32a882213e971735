"""The short causal convolution in front of the delta rule.

A block needs the W - 1 tokens before it, its halo. Ranks exchange the tails of their blocks, and send the halo's
gradient back the same way.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.backend import accumulator_dtype, resolve_backend
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.replay import remembered

_SLICE_ELEMENTS = 2**19


def causal_conv1d(x: Tensor, weight: Tensor, layout: SequenceLayout, backend: str = "auto") -> Tensor:
    """SiLU of the depthwise convolution of x [T, C] with weight [C, W], whose last tap meets the current token.

    It restarts at every sample. The gradient of `weight` is this rank's share: sum it over the group.
    """
    if x.ndim != 2 or weight.ndim != 2 or len(weight) != x.shape[1]:
        raise ValueError(f"expected x [T, C] and weight [C, W], got {list(x.shape)} and {list(weight.shape)}")
    layout.check_tokens(x=x)
    if resolve_backend(backend, x.device) == "torch":
        return _Convolution.apply(x, weight, layout, _conv_fwd, _conv_bwd)
    from slimecp.ops.kernels.convolution import conv_bwd, conv_fwd

    return _Convolution.apply(x, weight, layout, conv_fwd, conv_bwd)


class _Convolution(torch.autograd.Function):
    """The halo is [blocks, W - 1, C], or None if nothing can precede a block. Its gradient is fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layout: SequenceLayout, fwd: Callable, bwd: Callable) -> Tensor:
        reach = weight.shape[1] - 1
        halo = None
        if layout.cp_size > 1 and reach:
            rows = _halo_rows(layout, reach, x.device)
            halo = remembered("halo", lambda: layout.all_gather(_tails(x, layout, reach)).flatten(0, 1)[rows])
        ctx.save_for_backward(x, halo, weight)
        ctx.layout, ctx.bwd = layout, bwd
        return fwd(x, halo, weight, layout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, halo, weight = ctx.saved_tensors
        layout = ctx.layout
        d_x, d_halo, d_weight = ctx.bwd(d_out, x, halo, weight, layout)
        if halo is not None:
            reach = halo.shape[1]
            own = _tails(d_x, layout, reach)
            d_tails = d_halo.new_zeros(layout.cp_size * len(own), *own.shape[1:])
            d_tails.flatten(0, 1).index_add_(0, _halo_rows(layout, reach, x.device).flatten(), d_halo.flatten(0, 1))
            own += layout.reduce_scatter(d_tails)
        return d_x, d_weight.to(weight.dtype), None, None, None


def _tails(x: Tensor, layout: SequenceLayout, reach: int) -> Tensor:
    return x.unflatten(0, (-1, layout.block_tokens))[:, -reach:]


def _halo_rows(layout: SequenceLayout, reach: int, device: torch.device) -> Tensor:
    """[blocks, reach]: rows of the gathered tails. A halo spans several blocks when they are shorter than it."""

    def build() -> NDArray[np.int64]:
        tail = min(reach, layout.block_tokens)

        def row(token: int) -> int:
            block, offset = divmod(max(token, 0), tail)  # what lies before the stream is masked later
            return layout.gathered_row(block) * tail + offset

        return np.array([[row(block.index * tail - reach + i) for i in range(reach)] for block in layout.blocks])

    return layout.table(("halo", reach), device, build)


# The torch back end sets the pieces apart by gaps of W - 1 rows, which hold zeros or the halo. No tap needs a mask.


def _spread_rows(layout: SequenceLayout, reach: int, device: torch.device) -> Tensor:
    def build() -> NDArray[np.int64]:
        lengths = [piece.length for piece in layout.pieces]
        return np.arange(layout.local_tokens) + reach * np.repeat(np.arange(len(lengths)), lengths)

    return layout.table(("spread", reach), device, build)


def _halo_slices(layout: SequenceLayout, reach: int) -> list[tuple[slice, slice]]:
    """Per block: the halo rows that belong to its first sample, and their place in the spread tensor."""
    slices, gaps = [], 0
    for block in layout.blocks:
        skipped = reach - min(reach, block.pieces[0].before)
        gap = block.start + gaps * reach
        slices.append((slice(skipped, reach), slice(gap + skipped, gap + reach)))
        gaps += len(block.pieces)
    return slices


def _convolve(
    x: Tensor, halo: Tensor | None, weight: Tensor, layout: SequenceLayout, channels: slice
) -> tuple[Tensor, Tensor, Tensor]:
    """The spread input, the taps [W, C], and their convolution before SiLU."""
    x, dtype, reach = x[:, channels], accumulator_dtype(x), weight.shape[1] - 1
    spread = x.new_zeros(len(x) + reach * len(layout.pieces), x.shape[1], dtype=dtype)
    spread[reach:].index_copy_(0, _spread_rows(layout, reach, x.device), x.to(dtype))
    if halo is not None:
        for rows, (source, target) in zip(halo, _halo_slices(layout, reach), strict=True):
            spread[target] = rows[source, channels]
    taps = weight[channels].to(dtype).T.contiguous()
    total = spread[reach:] * taps[reach]
    for tap in range(reach):
        total.addcmul_(spread[tap : tap + len(total)], taps[tap])
    return spread, taps, total


def _channel_slices(x: Tensor) -> list[slice]:
    """On a CPU, few enough channels at a time that the temporaries stay in the cache."""
    step = max(64, _SLICE_ELEMENTS // len(x) // 64 * 64) if x.is_cpu else x.shape[1]
    return [slice(start, start + step) for start in range(0, x.shape[1], step)]


def _conv_fwd(x: Tensor, halo: Tensor | None, weight: Tensor, layout: SequenceLayout) -> Tensor:
    out, rows = x.new_empty(x.shape), _spread_rows(layout, weight.shape[1] - 1, x.device)
    for channels in _channel_slices(x):
        _, _, total = _convolve(x, halo, weight, layout, channels)
        out[:, channels] = F.silu(total.index_select(0, rows), inplace=True)
    return out


def _conv_bwd(
    d_out: Tensor, x: Tensor, halo: Tensor | None, weight: Tensor, layout: SequenceLayout
) -> tuple[Tensor, Tensor | None, Tensor]:
    dtype, reach = accumulator_dtype(x), weight.shape[1] - 1
    rows = _spread_rows(layout, reach, x.device)
    d_x, d_weight = x.new_empty(x.shape), weight.new_empty(weight.shape, dtype=dtype)
    d_halo = None if halo is None else torch.zeros_like(halo, dtype=dtype)
    for channels in _channel_slices(x):
        spread, taps, total = _convolve(x, halo, weight, layout, channels)
        d_rows = torch.ops.aten.silu_backward(d_out[:, channels].to(dtype), total.index_select(0, rows))
        d_total = torch.zeros_like(total).index_copy_(0, rows, d_rows)
        windows = [spread[tap : tap + len(total)] for tap in range(len(taps))]
        d_weight[channels] = torch.stack([torch.mul(window, d_total, out=total).sum(0) for window in windows], dim=1)
        d_spread = spread.zero_()
        for window, tap in zip(windows, taps, strict=True):
            window.addcmul_(d_total, tap)
        d_x[:, channels] = d_spread[reach:].index_select(0, rows)
        if d_halo is not None:
            for d_block, (source, target) in zip(d_halo, _halo_slices(layout, reach), strict=True):
                d_block[source, channels] = d_spread[target]
    return d_x, d_halo, d_weight
