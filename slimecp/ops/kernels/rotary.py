# mypy: disable-error-code="no-untyped-def"
"""A head's RMS norm and its rotary embedding, one kernel each way. A row is one head of one token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import cdiv, launch, summing_programs, tile_size

_TILE_ELEMENTS, _WARPS = 1024, 4


@triton.jit
def _turn(cos, sin, tokens, columns, real, HALF: tl.constexpr, START: tl.constexpr, NEIGHBOURS: tl.constexpr):
    """Each channel's partner, and the factors with which the two enter its result."""
    places = columns - START
    turned = real & (places >= 0) & (places < 2 * HALF)
    if NEIGHBOURS:
        first, pairs = places % 2 == 0, places // 2
        partners = tl.where(first, columns + 1, columns - 1)
    else:
        first = places < HALF
        pairs, partners = tl.where(first, places, places - HALF), tl.where(first, columns + HALF, columns - HALF)
    angles = tokens * HALF + pairs
    c, s = tl.load(cos + angles, turned, 1.0), tl.load(sin + angles, turned, 0.0)
    return partners, turned, c, tl.where(first, -s, s)


@triton.jit(do_not_specialize=["count"])
def rotary_fwd_kernel(
    x, weight, cos, sin, out, count, eps, token_stride: tl.constexpr, head_stride: tl.constexpr,
    NORMS: tl.constexpr, CENTERED: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    START: tl.constexpr, NEIGHBOURS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns, real = tl.arange(0, COLUMNS)[None, :], rows < count
    partners, turned, c, s = _turn(cos, sin, rows // HEADS, columns, real, HALF, START, NEIGHBOURS)
    x += rows // HEADS * token_stride + rows % HEADS * head_stride
    values = tl.load(x + columns, real & (columns < DIM), 0.0).to(tl.float32)
    others = tl.load(x + partners, turned, 0.0).to(tl.float32)
    if NORMS:
        scale = tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
        values *= scale * (tl.load(weight + columns, columns < DIM, 0.0).to(tl.float32) + CENTERED)
        has_partner = (columns >= START) & (columns < START + 2 * HALF)
        others *= scale * (tl.load(weight + partners, has_partner, 0.0).to(tl.float32) + CENTERED)
    tl.store(out + rows * DIM + columns, values * c + others * s, real & (columns < DIM))


@triton.jit(do_not_specialize=["count"])
def rotary_bwd_kernel(
    d_out, x, weight, cos, sin, d_x, d_weights, count, eps, token_stride: tl.constexpr, head_stride: tl.constexpr,
    NORMS: tl.constexpr, CENTERED: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    START: tl.constexpr, NEIGHBOURS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(program * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS).to(tl.int64))[:, None]
        real = rows < count
        mask = real & (columns < DIM)
        partners, turned, c, s = _turn(cos, sin, rows // HEADS, columns, real, HALF, START, NEIGHBOURS)
        d_values = tl.load(d_out + rows * DIM + columns, mask, 0.0).to(tl.float32) * c
        d_values -= tl.load(d_out + rows * DIM + partners, turned, 0.0).to(tl.float32) * s
        if NORMS:
            starts = rows // HEADS * token_stride + rows % HEADS * head_stride
            values = tl.load(x + starts + columns, mask, 0.0).to(tl.float32)
            scale = tl.where(real, tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None], 0.0)
            unit = values * scale
            d_gain += d_values * unit
            d_values *= tl.load(weight + columns, columns < DIM, 0.0).to(tl.float32) + CENTERED
            d_values = (d_values - unit * (tl.sum(d_values * unit, 1) / DIM)[:, None]) * scale
        tl.store(d_x + rows * DIM + columns, d_values, mask)
    if NORMS:
        tl.store(d_weights + program * DIM + columns, tl.sum(d_gain, 0)[None, :], columns < DIM)


def _constants(
    x: Tensor, weight: Tensor | None, cos: Tensor, zero_centered: bool, start: int, neighbours: bool
) -> dict[str, int]:
    (_, heads, dim), (token_stride, head_stride, _) = x.shape, x.stride()
    columns = tile_size(dim)
    return {
        "token_stride": token_stride, "head_stride": head_stride, "NORMS": weight is not None,
        "CENTERED": int(zero_centered), "HEADS": heads, "DIM": dim, "HALF": cos.shape[-1], "START": start,
        "NEIGHBOURS": neighbours, "ROWS": max(1, _TILE_ELEMENTS // columns), "COLUMNS": columns, "num_warps": _WARPS,
    }  # fmt: skip


def rotary_fwd(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, *options: Any) -> Tensor:
    count, constants, out = x.shape[0] * x.shape[1], _constants(x, weight, cos, *options), x.new_empty(x.shape)
    grid = (cdiv(count, constants["ROWS"]),)
    launch(rotary_fwd_kernel, grid, x, x if weight is None else weight, cos, sin, out, count, eps, **constants)
    return out


def rotary_bwd(
    d_out: Tensor, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, *options: Any
) -> tuple[Tensor, Tensor | None]:
    count, constants = x.shape[0] * x.shape[1], _constants(x, weight, cos, *options)
    programs = summing_programs(x, cdiv(count, constants["ROWS"]), _WARPS)
    d_x, d_weights = x.new_empty(x.shape), x.new_empty((programs, x.shape[2]), dtype=torch.float32)
    launch(
        rotary_bwd_kernel, (programs,), d_out.contiguous(), x, x if weight is None else weight, cos, sin, d_x,
        d_weights, count, eps, **constants,
    )  # fmt: skip
    return d_x, None if weight is None else d_weights
