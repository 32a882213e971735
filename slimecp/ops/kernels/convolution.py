# mypy: disable-error-code="no-untyped-def"
"""The causal convolution with SiLU, one kernel each way. Rows count from a block's start, its halo before 0."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import cdiv, dense_rows, launch, tile_size
from slimecp.ops.local_blocks import LocalBlocks

_COLUMNS = 64


@triton.jit
def _load_rows(x, halo, stride, rows, columns, mask, CHANNELS: tl.constexpr, HALO: tl.constexpr):
    in_columns = (columns < CHANNELS)[None, :]
    values = tl.load(x + (rows * stride)[:, None] + columns[None, :], (mask & (rows >= 0))[:, None] & in_columns, 0.0)
    if HALO > 0 and tl.program_id(0) == 0:
        offsets = ((rows + HALO) * CHANNELS)[:, None] + columns[None, :]
        values += tl.load(halo + offsets, (mask & (rows < 0))[:, None] & in_columns, 0.0)
    return values.to(tl.float32)


@triton.jit
def _load_tap(taps, columns, back, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.load(taps + (WIDTH - 1 - back) * CHANNELS + columns, columns < CHANNELS, 0.0).to(tl.float32)[None, :]


@triton.jit
def _convolve(
    x, halo, taps, stride, rows, columns, positions,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, HALO: tl.constexpr, BIAS: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for back in tl.static_range(WIDTH):
        earlier = _load_rows(x, halo, stride, rows - back, columns, positions >= back, CHANNELS, HALO)
        total += earlier * _load_tap(taps, columns, back, CHANNELS, WIDTH)
    if BIAS:  # the row after the taps
        total += _load_tap(taps, columns, -1, CHANNELS, WIDTH)
    return total


@triton.jit(do_not_specialize=["block_tokens"])
def conv_fwd_kernel(
    x, halo, taps, token_positions, out, stride: tl.constexpr, block_tokens,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HALO: tl.constexpr,
    BIAS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    block = tl.program_id(2).to(tl.int64)
    first = block * block_tokens
    x += first * stride
    halo += block * (HALO * CHANNELS)
    positions = tl.load(token_positions + first + rows, rows < block_tokens, -1)
    total = _convolve(x, halo, taps, stride, rows, columns, positions, CHANNELS, WIDTH, HALO, BIAS)
    mask = (rows < block_tokens)[:, None] & (columns < CHANNELS)[None, :]
    tl.store(out + (first + rows)[:, None] * CHANNELS + columns[None, :], total * tl.sigmoid(total), mask)


@triton.jit(do_not_specialize=["block_tokens"])
def conv_bwd_kernel(
    d_out, x, halo, taps, token_positions, d_x, d_halo, d_weight,
    d_out_stride: tl.constexpr, stride: tl.constexpr, block_tokens,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HALO: tl.constexpr,
    BIAS: tl.constexpr,
):  # fmt: skip
    """A row's gradient needs the W - 1 rows after it, so tiles overlap and each owns all but its last W - 1 rows."""
    tile, within = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    rows = tile * (ROWS - WIDTH + 1) - HALO + within
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    block = tl.program_id(2).to(tl.int64)
    first, halo_start = block * block_tokens, block * (HALO * CHANNELS)
    x += first * stride
    halo += halo_start
    inside, in_columns = (rows >= 0) & (rows < block_tokens), (columns < CHANNELS)[None, :]

    positions = tl.load(token_positions + first + rows, inside, -1)
    total = _convolve(x, halo, taps, stride, rows, columns, positions, CHANNELS, WIDTH, HALO, BIAS)
    counted = (positions >= 0)[:, None] & in_columns
    d_y = tl.load(d_out + (first + rows)[:, None] * d_out_stride + columns[None, :], counted, 0.0)
    opening = tl.sigmoid(total)
    d_total = d_y.to(tl.float32) * opening * (1 + total * (1 - opening))

    owned = (within < ROWS - WIDTH + 1) & (rows < block_tokens)
    values = _load_rows(x, halo, stride, rows, columns, owned, CHANNELS, HALO)
    d_weight += (block * tl.num_programs(0) + tile) * ((WIDTH + BIAS) * CHANNELS)
    if BIAS:
        d_bias = tl.sum(tl.where(owned[:, None], d_total, 0.0), 0)
        tl.store(d_weight + WIDTH * CHANNELS + columns, d_bias, columns < CHANNELS)
    d_values = tl.zeros((ROWS, COLUMNS), tl.float32)
    for back in tl.static_range(WIDTH):
        later = d_total
        if back > 0:
            source = tl.broadcast_to(tl.minimum(within + back, ROWS - 1)[:, None], (ROWS, COLUMNS))
            reader = rows + back
            reaches = tl.load(token_positions + first + reader, (reader >= 0) & (reader < block_tokens), -1) >= back
            later = tl.where(reaches[:, None], tl.gather(d_total, source, 0), 0.0)
        d_values += later * _load_tap(taps, columns, back, CHANNELS, WIDTH)
        tl.store(d_weight + (WIDTH - 1 - back) * CHANNELS + columns, tl.sum(later * values, 0), columns < CHANNELS)

    tl.store(
        d_x + (first + rows)[:, None] * CHANNELS + columns[None, :], d_values, (owned & inside)[:, None] & in_columns
    )
    if HALO > 0 and tile == 0:
        offsets = halo_start + (rows + HALO)[:, None] * CHANNELS + columns[None, :]
        tl.store(d_halo + offsets, d_values, (rows < 0)[:, None] & in_columns)


def _taps(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.T.contiguous() if bias is None else torch.cat([weight.T, bias[None]])


def _constants(weight: Tensor, bias: Tensor | None, halo: Tensor | None) -> dict[str, int]:
    channels, width = weight.shape
    rows, halo_rows = max(64, tile_size(4 * width)), 0 if halo is None else width - 1  # only tile 0 sees the halo
    sizes = {"CHANNELS": channels, "WIDTH": width, "ROWS": rows, "COLUMNS": _COLUMNS, "HALO": halo_rows}
    return sizes | {"BIAS": int(bias is not None)}


def conv_fwd(x: Tensor, halo: Tensor | None, weight: Tensor, bias: Tensor | None, layout: LocalBlocks) -> Tensor:
    x, out, constants = dense_rows(x), x.new_empty(x.shape), _constants(weight, bias, halo)
    grid = (cdiv(layout.block_tokens, constants["ROWS"]), cdiv(len(weight), _COLUMNS), len(layout.blocks))
    launch(
        conv_fwd_kernel, grid, x, x if halo is None else halo, _taps(weight, bias), layout.positions(x.device), out,
        x.stride(0), layout.block_tokens, **constants, num_warps=8, maxnreg=128,
    )  # fmt: skip
    return out


def conv_bwd(
    d_out: Tensor,
    x: Tensor,
    halo: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    layout: LocalBlocks,
    skipped: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The rows `skipped` of d_out, which are the layout's seams, count as zero."""
    positions = every = layout.positions(x.device)
    if skipped is not None:
        positions = layout.cached(("past seams", weight.shape[1], x.device), lambda: every.index_fill(0, skipped, -1))
    d_out, x, constants = dense_rows(d_out), dense_rows(x), _constants(weight, bias, halo)
    channels, width = weight.shape
    halo_rows = constants["HALO"]
    tiles = cdiv(layout.block_tokens + halo_rows, constants["ROWS"] - width + 1)
    d_x = x.new_empty(x.shape)
    d_halo = x.new_empty(len(layout.blocks), halo_rows, channels, dtype=torch.float32)
    d_weights = x.new_empty(len(layout.blocks) * tiles, width + constants["BIAS"], channels, dtype=torch.float32)
    launch(
        conv_bwd_kernel, (tiles, cdiv(channels, _COLUMNS), len(layout.blocks)),
        d_out, x, x if halo is None else halo, _taps(weight, bias), positions,
        d_x, d_halo, d_weights, d_out.stride(0), x.stride(0), layout.block_tokens, **constants,
        num_warps=8, maxnreg=128,
    )  # fmt: skip
    return d_x, None if halo is None else d_halo, d_weights.sum(0).T
