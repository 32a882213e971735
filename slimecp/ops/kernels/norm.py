# mypy: disable-error-code="no-untyped-def"
"""The gated RMS norm, one kernel each way. A row is one head of one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import cdiv, dense_rows, launch, tile_size

_TILE_ELEMENTS = 2048
_TILES_PER_PROGRAM = 8  # in backward, where each program writes its own partial weight gradient


@triton.jit
def _load_rows(x, stride, rows, columns, mask, HEADS: tl.constexpr, DIM: tl.constexpr):
    starts = rows // HEADS * stride + rows % HEADS * DIM
    return tl.load(x + starts[:, None] + columns[None, :], mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def norm_fwd_kernel(
    x, gate, weight, out, x_stride: tl.constexpr, gate_stride: tl.constexpr, count, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    mask = (rows < count)[:, None] & (columns < DIM)[None, :]
    values = _load_rows(x, x_stride, rows, columns, mask, HEADS, DIM)
    z = _load_rows(gate, gate_stride, rows, columns, mask, HEADS, DIM)
    gain = tl.load(weight + columns, columns < DIM, 0.0).to(tl.float32)
    unit = values * tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    scaled = unit * gain[None, :]
    if SILU:
        scaled *= z
    tl.store(out + rows[:, None] * DIM + columns[None, :], scaled * tl.sigmoid(z), mask)


@triton.jit(do_not_specialize=["count"])
def norm_bwd_kernel(
    d_out, x, gate, weight, d_x, d_gate, d_weight,
    d_out_stride: tl.constexpr, x_stride: tl.constexpr, gate_stride: tl.constexpr, count, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
    SILU: tl.constexpr,
):  # fmt: skip
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    gain = tl.load(weight + columns, columns < DIM, 0.0).to(tl.float32)[None, :]
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    first = program * (TILES * ROWS)
    for start in range(first, tl.minimum(first + TILES * ROWS, count), ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        mask = (rows < count)[:, None] & (columns < DIM)[None, :]
        values = _load_rows(x, x_stride, rows, columns, mask, HEADS, DIM)
        z = _load_rows(gate, gate_stride, rows, columns, mask, HEADS, DIM)
        d_y = _load_rows(d_out, d_out_stride, rows, columns, mask, HEADS, DIM)
        scale = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1) / DIM + eps), 0.0)[:, None]
        unit, opening = values * scale, tl.sigmoid(z)
        d_scaled = (d_y * z if SILU else d_y) * opening
        d_gain += d_scaled * unit
        d_unit = d_scaled * gain
        offsets = rows[:, None] * DIM + columns[None, :]
        tl.store(d_x + offsets, (d_unit - unit * (tl.sum(d_unit * unit, 1) / DIM)[:, None]) * scale, mask)
        slope = 1 + z * (1 - opening) if SILU else 1 - opening
        tl.store(d_gate + offsets, d_y * unit * gain * opening * slope, mask)
    tl.store(d_weight + program * DIM + columns, tl.sum(d_gain, 0), columns < DIM)


def _constants(x: Tensor, silu: bool) -> dict[str, int]:
    columns = tile_size(x.shape[2])
    rows = max(1, _TILE_ELEMENTS // columns)
    return {"HEADS": x.shape[1], "DIM": x.shape[2], "ROWS": rows, "COLUMNS": columns, "SILU": silu}


def norm_fwd(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool) -> Tensor:
    x, gate, out = dense_rows(x), dense_rows(gate), x.new_empty(x.shape)
    count, constants = len(x) * x.shape[1], _constants(x, silu)
    grid = (cdiv(count, constants["ROWS"]),)
    launch(
        norm_fwd_kernel, grid, x, gate, weight.contiguous(), out, x.stride(0), gate.stride(0), count, eps, **constants
    )
    return out


def norm_bwd(
    d_out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = [dense_rows(tensor) for tensor in (d_out, x, gate)]
    count, constants = len(x) * x.shape[1], _constants(x, silu)
    programs = cdiv(count, constants["ROWS"] * _TILES_PER_PROGRAM)
    d_x, d_gate = x.new_empty(x.shape), gate.new_empty(gate.shape)
    d_weights = x.new_empty(programs, len(weight), dtype=torch.float32)
    launch(
        norm_bwd_kernel, (programs,), *tensors, weight.contiguous(), d_x, d_gate, d_weights,
        *(tensor.stride(0) for tensor in tensors), count, eps, **constants, TILES=_TILES_PER_PROGRAM,
    )  # fmt: skip
    return d_x, d_gate, d_weights.sum(0).to(weight.dtype)
