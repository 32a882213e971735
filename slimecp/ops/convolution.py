"""The short causal convolution in front of the delta rule.

Nearly all tokens read only their own piece, and are convolved while the halos travel. The rest, the seams, get a
second, tiny convolution. Backward does the seams first, and the rest while the halos' gradients travel back.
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
from slimecp.ops.halos import plan_seams
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.local_blocks import LocalBlocks
from slimecp.ops.replay import remembered

_SLICE_ELEMENTS = 2**19


def causal_conv1d(
    x: Tensor, weight: Tensor, layout: SequenceLayout, backend: str = "auto", bias: Tensor | None = None
) -> Tensor:
    """SiLU of the depthwise convolution of x [T, C] with weight [C, W], whose last tap meets the current token.

    It restarts at every sample. `bias` [C] is added before SiLU. Its gradient and that of `weight` are this rank's
    share: sum them over the group.
    """
    if x.ndim != 2 or weight.ndim != 2 or len(weight) != x.shape[1]:
        raise ValueError(f"expected x [T, C] and weight [C, W], got {list(x.shape)} and {list(weight.shape)}")
    if bias is not None and bias.shape != x.shape[1:]:
        raise ValueError(f"expected x [T, C] and bias [C], got {list(x.shape)} and {list(bias.shape)}")
    layout.check_tokens(x=x)
    if resolve_backend(backend, x.device) == "torch":
        return _Convolution.apply(x, weight, bias, layout, _conv_fwd, _conv_bwd)
    from slimecp.ops.kernels.convolution import conv_bwd, conv_fwd

    return _Convolution.apply(x, weight, bias, layout, conv_fwd, conv_bwd)


class _Convolution(torch.autograd.Function):
    """A back end takes a halo of [blocks, W - 1, C], or None to read zeros instead. The halo's gradient is fp32.

    So is the weight's, which has one more column for a bias.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layout: SequenceLayout, fwd: Callable, bwd: Callable
    ) -> Tensor:
        reach = weight.shape[1] - 1
        weight = weight.T.contiguous().T  # tap by tap, as every pass here and in backward reads it
        out = halo = at_seams = None
        if seams := plan_seams(layout, reach, x.device):

            def exchange() -> tuple[Tensor, Tensor | None]:
                nonlocal out
                offers = layout.start_all_gather(x.index_select(0, seams.offered))
                out = fwd(x, None, weight, bias, layout)
                halo = offers().index_select(0, seams.halos).view(-1, reach, x.shape[1])
                return halo, seams.unload(fwd(seams.load(x), halo, weight, bias, seams.layout)) if len(halo) else None

            halo, at_seams = remembered("halo", exchange)
        if out is None:
            out = fwd(x, None, weight, bias, layout)
        if seams and at_seams is not None:
            out.index_copy_(0, seams.rows, at_seams)
        ctx.save_for_backward(x, halo, weight, bias)
        ctx.layout, ctx.seams, ctx.bwd = layout, seams, bwd
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, halo, weight, bias = ctx.saved_tensors
        layout, seams = ctx.layout, ctx.seams
        if seams is None:
            d_x, _, d_weight = ctx.bwd(d_out, x, None, weight, bias, layout)
            return d_x, *_apart(d_weight, weight, bias), None, None, None
        d_offers = x.new_zeros(layout.cp_size * len(seams.offered), x.shape[1], dtype=accumulator_dtype(x))
        if len(halo):
            d_seams, d_halo, d_weight_at_seams = ctx.bwd(
                seams.load(d_out), seams.load(x), halo, weight, bias, seams.layout
            )
            d_offers.index_add_(0, seams.halos, d_halo.flatten(0, 1))
        d_offered = layout.start_reduce_scatter(d_offers)
        d_x, _, d_weight = ctx.bwd(d_out, x, None, weight, bias, layout, seams.rows)
        if len(halo):
            d_x.index_add_(0, seams.rows, seams.unload(d_seams))
            d_weight += d_weight_at_seams
        d_x.index_add_(0, seams.offered, d_offered().to(d_x.dtype))
        return d_x, *_apart(d_weight, weight, bias), None, None, None


def _apart(gradient: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    taps = gradient[:, : weight.shape[1]].to(weight.dtype, memory_format=torch.contiguous_format)
    return taps, None if bias is None else gradient[:, -1].to(bias.dtype)


# The torch back end sets the pieces apart by gaps of W - 1 rows, which hold zeros or the halo. No tap needs a mask.


def _spread_rows(layout: LocalBlocks, reach: int, device: torch.device) -> Tensor:
    def build() -> NDArray[np.int64]:
        lengths = [piece.length for piece in layout.pieces]
        return np.arange(layout.local_tokens) + reach * np.repeat(np.arange(len(lengths)), lengths)

    return layout.table(("spread", reach), device, build)


def _halo_slices(layout: LocalBlocks, reach: int) -> list[tuple[slice, slice]]:
    """Per block: the halo rows that belong to its first sample, and their place in the spread tensor."""
    slices, gaps = [], 0
    for block in layout.blocks:
        skipped = reach - min(reach, block.pieces[0].before)
        gap = block.start + gaps * reach
        slices.append((slice(skipped, reach), slice(gap + skipped, gap + reach)))
        gaps += len(block.pieces)
    return slices


def _convolve(
    x: Tensor, halo: Tensor | None, weight: Tensor, bias: Tensor | None, layout: LocalBlocks, channels: slice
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
    return spread, taps, total if bias is None else total.add_(bias[channels])


def _channel_slices(x: Tensor) -> list[slice]:
    """On a CPU, few enough channels at a time that the temporaries stay in the cache."""
    step = max(64, _SLICE_ELEMENTS // len(x) // 64 * 64) if x.is_cpu else x.shape[1]
    return [slice(start, start + step) for start in range(0, x.shape[1], step)]


def _conv_fwd(x: Tensor, halo: Tensor | None, weight: Tensor, bias: Tensor | None, layout: LocalBlocks) -> Tensor:
    out, rows = x.new_empty(x.shape), _spread_rows(layout, weight.shape[1] - 1, x.device)
    for channels in _channel_slices(x):
        _, _, total = _convolve(x, halo, weight, bias, layout, channels)
        out[:, channels] = F.silu(total.index_select(0, rows), inplace=True)
    return out


def _conv_bwd(
    d_out: Tensor,
    x: Tensor,
    halo: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    layout: LocalBlocks,
    skipped: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The rows `skipped` of d_out count as zero."""
    dtype, reach = accumulator_dtype(x), weight.shape[1] - 1
    rows = _spread_rows(layout, reach, x.device)
    d_x, d_weight = x.new_empty(x.shape), weight.new_empty(len(weight), reach + 1 + (bias is not None), dtype=dtype)
    d_halo = None if halo is None else torch.zeros_like(halo, dtype=dtype)
    for channels in _channel_slices(x):
        spread, taps, total = _convolve(x, halo, weight, bias, layout, channels)
        d_rows = torch.ops.aten.silu_backward(d_out[:, channels].to(dtype), total.index_select(0, rows))
        if skipped is not None:
            d_rows.index_fill_(0, skipped, 0)
        d_total = torch.zeros_like(total).index_copy_(0, rows, d_rows)
        windows = [spread[tap : tap + len(total)] for tap in range(len(taps))]
        sums = [torch.mul(window, d_total, out=total).sum(0) for window in windows]
        d_weight[channels] = torch.stack(sums if bias is None else [*sums, d_rows.sum(0)], dim=1)
        d_spread = spread.zero_()
        for window, tap in zip(windows, taps, strict=True):
            window.addcmul_(d_total, tap)
        d_x[:, channels] = d_spread[reach:].index_select(0, rows)
        if d_halo is not None:
            for d_block, (source, target) in zip(d_halo, _halo_slices(layout, reach), strict=True):
                d_block[source, channels] = d_spread[target]
    return d_x, d_halo, d_weight
