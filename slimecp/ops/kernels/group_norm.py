# mypy: disable-error-code="no-untyped-def"
"""The gated group norm, one kernel each way. A program works on one group of some tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import cdiv, dense_rows, launch, summing_programs, tile_size
from slimecp.ops.kernels.tiles import load_tile, store_tile

_TILE_ELEMENTS, _WARP_ELEMENTS = 2048, 512


@triton.jit(do_not_specialize=["count"])
def group_norm_fwd_kernel(
    x, gate, weight, out, x_stride: tl.constexpr, gate_stride: tl.constexpr, count, eps,
    GROUPS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.program_id(1) * DIM
    z = load_tile(gate + first, gate_stride, rows, count, columns, DIM).to(tl.float32)
    gated = load_tile(x + first, x_stride, rows, count, columns, DIM).to(tl.float32) * z * tl.sigmoid(z)
    gain = tl.load(weight + first + columns, columns < DIM, 0.0).to(tl.float32)
    unit = gated * tl.rsqrt(tl.sum(gated * gated, 1) / DIM + eps)[:, None]
    store_tile(out + first, GROUPS * DIM, rows, count, columns, DIM, unit * gain[None, :])


@triton.jit(do_not_specialize=["count"])
def group_norm_bwd_kernel(
    d_out, x, gate, weight, d_x, d_gate, d_weight,
    d_out_stride: tl.constexpr, x_stride: tl.constexpr, gate_stride: tl.constexpr, count, eps,
    GROUPS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program, columns, first = tl.program_id(0), tl.arange(0, COLUMNS), tl.program_id(1) * DIM
    gain = tl.load(weight + first + columns, columns < DIM, 0.0).to(tl.float32)[None, :]
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(program * ROWS, count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        values = load_tile(x + first, x_stride, rows, count, columns, DIM).to(tl.float32)
        z = load_tile(gate + first, gate_stride, rows, count, columns, DIM).to(tl.float32)
        d_y = load_tile(d_out + first, d_out_stride, rows, count, columns, DIM).to(tl.float32)
        opening = tl.sigmoid(z)
        gated = values * z * opening
        scale = tl.where(rows < count, tl.rsqrt(tl.sum(gated * gated, 1) / DIM + eps), 0.0)[:, None]
        unit, d_unit = gated * scale, d_y * gain
        d_gain += d_y * unit
        d_gated = (d_unit - unit * (tl.sum(d_unit * unit, 1) / DIM)[:, None]) * scale * opening
        store_tile(d_x + first, GROUPS * DIM, rows, count, columns, DIM, d_gated * z)
        store_tile(d_gate + first, GROUPS * DIM, rows, count, columns, DIM, d_gated * values * (1 + z * (1 - opening)))
    tl.store(d_weight + program * (GROUPS * DIM) + first + columns, tl.sum(d_gain, 0), columns < DIM)


def _constants(x: Tensor) -> dict[str, int]:
    columns = tile_size(x.shape[2])
    rows = max(1, _TILE_ELEMENTS // columns)
    warps = min(16, rows * columns // _WARP_ELEMENTS)
    return {"GROUPS": x.shape[1], "DIM": x.shape[2], "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def group_norm_fwd(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, gate, out, constants = dense_rows(x), dense_rows(gate), x.new_empty(x.shape), _constants(x)
    launch(
        group_norm_fwd_kernel, (cdiv(len(x), constants["ROWS"]), x.shape[1]),
        x, gate, weight.contiguous(), out, x.stride(0), gate.stride(0), len(x), eps, **constants,
    )  # fmt: skip
    return out


def group_norm_bwd(d_out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    tensors, constants, groups = [dense_rows(each) for each in (d_out, x, gate)], _constants(x), x.shape[1]
    programs = cdiv(summing_programs(x, groups * cdiv(len(x), constants["ROWS"]), constants["num_warps"]), groups)
    gradients = x.new_empty(x.shape), gate.new_empty(x.shape), x.new_empty(programs, len(weight), dtype=torch.float32)
    launch(
        group_norm_bwd_kernel, (programs, groups), *tensors, weight.contiguous(), *gradients,
        *(each.stride(0) for each in tensors), len(x), eps, **constants,
    )  # fmt: skip
    return gradients
