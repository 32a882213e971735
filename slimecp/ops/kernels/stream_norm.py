# mypy: disable-error-code="no-untyped-def"
"""The residual stream's sum and its RMS norm, one kernel each way. A row is one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import cdiv, launch, summing_programs, tile_size

_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["count"])
def stream_norm_fwd_kernel(
    x, update, weight, total, out, count, eps,
    ADDS: tl.constexpr, CENTERED: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    mask, offsets = (rows < count)[:, None] & (columns < DIM)[None, :], rows[:, None] * DIM + columns[None, :]
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if ADDS:  # backward sees only the rounded sum, so that is what is normalised
        rounded = (values + tl.load(update + offsets, mask, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask)
        values = rounded.to(tl.float32)
    gain = tl.load(weight + columns, columns < DIM, 0.0).to(tl.float32) + CENTERED
    scale = tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)
    tl.store(out + offsets, values * scale[:, None] * gain[None, :], mask)


@triton.jit(do_not_specialize=["count"])
def stream_norm_bwd_kernel(
    d_out, d_total, x, weight, d_x, d_weights, count, eps,
    ADDS: tl.constexpr, CENTERED: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    gain = tl.load(weight + columns, columns < DIM, 0.0).to(tl.float32)[None, :] + CENTERED
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(program * ROWS, count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        mask, offsets = (rows < count)[:, None] & (columns < DIM)[None, :], rows[:, None] * DIM + columns[None, :]
        values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        d_y = tl.load(d_out + offsets, mask, 0.0).to(tl.float32)
        scale = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1) / DIM + eps), 0.0)[:, None]
        unit, d_unit = values * scale, d_y * gain
        d_gain += d_y * unit
        d_values = (d_unit - unit * (tl.sum(d_unit * unit, 1) / DIM)[:, None]) * scale
        if ADDS:
            d_values += tl.load(d_total + offsets, mask, 0.0).to(tl.float32)
        tl.store(d_x + offsets, d_values, mask)
    tl.store(d_weights + program * DIM + columns, tl.sum(d_gain, 0), columns < DIM)


def _constants(dim: int, zero_centered: bool) -> dict[str, int]:
    columns = tile_size(dim)
    rows, warps = max(1, _TILE_ELEMENTS // columns), min(max(4, columns // 512), 16)
    return {"CENTERED": int(zero_centered), "DIM": dim, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def norm_fwd(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    dim, adds = x.shape[-1], update is not None
    count, constants = x.numel() // dim, _constants(dim, zero_centered)
    total, out = torch.empty_like(x) if adds else x, torch.empty_like(x)
    launch(
        stream_norm_fwd_kernel, (cdiv(count, constants["ROWS"]),),
        x, x if update is None else update, weight, total, out, count, eps, ADDS=adds, **constants,
    )  # fmt: skip
    return total, out


def norm_bwd(
    d_out: Tensor, d_total: Tensor | None, x: Tensor, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    dim = x.shape[-1]
    count, constants = x.numel() // dim, _constants(dim, zero_centered)
    programs = summing_programs(x, cdiv(count, constants["ROWS"]), constants["num_warps"])
    d_x, d_weights = torch.empty_like(x), x.new_empty((programs, dim), dtype=torch.float32)
    launch(
        stream_norm_bwd_kernel, (programs,), d_out, d_out if d_total is None else d_total, x, weight, d_x, d_weights,
        count, eps, ADDS=d_total is not None, **constants,
    )  # fmt: skip
    return d_x, d_weights
