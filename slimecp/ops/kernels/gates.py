# mypy: disable-error-code="no-untyped-def"
"""SwiGLU, squared ReLU, attention's output gate and the delta rule's two gates, one kernel each way."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import cdiv, launch, summing_programs, tile_size
from slimecp.ops.kernels.tiles import softplus

_TILE_ELEMENTS, _WARPS = 2048, 4
_ACTIVATION_COLUMNS = 256


@triton.jit(do_not_specialize=["count"])
def swiglu_fwd_kernel(
    x, scales, out, count, SCALED: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    for first in range(0, DIM, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask, offsets = (rows < count) & (columns < DIM), rows * (2 * DIM) + columns
        z = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        product = z * tl.sigmoid(z) * tl.load(x + offsets + DIM, mask, 0.0).to(tl.float32)
        if SCALED:
            product *= tl.load(scales + rows, rows < count, 0.0).to(tl.float32)
        tl.store(out + rows * DIM + columns, product, mask)


@triton.jit(do_not_specialize=["count"])
def swiglu_bwd_kernel(
    d_out, x, scales, d_x, d_scales, count,
    SCALED: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    d_scale = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, DIM, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask, offsets = (rows < count) & (columns < DIM), rows * (2 * DIM) + columns
        z, linear = tl.load(x + offsets, mask, 0.0).to(tl.float32), tl.load(x + offsets + DIM, mask, 0.0).to(tl.float32)
        d_y, opening = tl.load(d_out + rows * DIM + columns, mask, 0.0).to(tl.float32), tl.sigmoid(z)
        if SCALED:
            d_scale += d_y * z * opening * linear
            d_y *= tl.load(scales + rows, rows < count, 0.0).to(tl.float32)
        tl.store(d_x + offsets, d_y * linear * opening * (1 + z * (1 - opening)), mask)
        tl.store(d_x + offsets + DIM, d_y * z * opening, mask)
    if SCALED:
        tl.store(d_scales + rows, tl.sum(d_scale, 1)[:, None], rows < count)


@triton.jit(do_not_specialize=["count"])
def relu2_fwd_kernel(
    x, scales, out, count, SCALED: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    for first in range(0, DIM, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask, offsets = (rows < count) & (columns < DIM), rows * DIM + columns
        z = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        square = tl.where(z < 0, 0.0, z * z)  # a maximum would hide a NaN
        if SCALED:
            square *= tl.load(scales + rows, rows < count, 0.0).to(tl.float32)
        tl.store(out + offsets, square, mask)


@triton.jit(do_not_specialize=["count"])
def relu2_bwd_kernel(
    d_out, x, scales, d_x, d_scales, count,
    SCALED: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    d_scale = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, DIM, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask, offsets = (rows < count) & (columns < DIM), rows * DIM + columns
        z = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        half = tl.where(z < 0, 0.0, z) * tl.load(d_out + offsets, mask, 0.0).to(tl.float32)
        if SCALED:
            d_scale += half * z
            half *= tl.load(scales + rows, rows < count, 0.0).to(tl.float32)
        tl.store(d_x + offsets, 2 * half, mask)
    if SCALED:
        tl.store(d_scales + rows, tl.sum(d_scale, 1)[:, None], rows < count)


def _activation_tiles(x: Tensor, scale: Tensor | None, dim: int) -> tuple[tuple[int], int, dict[str, int]]:
    count, columns = x.numel() // x.shape[-1], min(tile_size(dim), _ACTIVATION_COLUMNS)
    rows = _TILE_ELEMENTS // columns
    return (cdiv(count, rows),), count, {"SCALED": scale is not None, "DIM": dim, "ROWS": rows, "COLUMNS": columns}


def _activation_fwd(kernel: Any, parts: int, x: Tensor, scale: Tensor | None) -> Tensor:
    grid, count, constants = _activation_tiles(x, scale, x.shape[-1] // parts)
    out = x.new_empty((*x.shape[:-1], constants["DIM"]))
    launch(kernel, grid, x, x if scale is None else scale, out, count, **constants)
    return out


def _activation_bwd(kernel: Any, d_out: Tensor, x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    grid, count, constants = _activation_tiles(x, scale, d_out.shape[-1])
    d_x, d_scale = torch.empty_like(x), None if scale is None else torch.empty_like(scale)
    scales, d_scales = (x, d_x) if scale is None else (scale, d_scale)
    launch(kernel, grid, d_out.contiguous(), x, scales, d_x, d_scales, count, **constants)
    return d_x, d_scale


swiglu_fwd, swiglu_bwd = partial(_activation_fwd, swiglu_fwd_kernel, 2), partial(_activation_bwd, swiglu_bwd_kernel)
relu2_fwd, relu2_bwd = partial(_activation_fwd, relu2_fwd_kernel, 1), partial(_activation_bwd, relu2_bwd_kernel)


@triton.jit
def _open(
    gate, count, token_stride: tl.constexpr, head_stride: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows < count) & (columns < DIM)
    z = tl.load(gate + rows // HEADS * token_stride + rows % HEADS * head_stride + columns, mask, 0.0)
    return tl.sigmoid(z.to(tl.float32)), rows * DIM + columns, mask


@triton.jit(do_not_specialize=["count"])
def gate_fwd_kernel(
    x, gate, out, count, token_stride: tl.constexpr, head_stride: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    opening, offsets, mask = _open(gate, count, token_stride, head_stride, HEADS, DIM, ROWS, COLUMNS)
    tl.store(out + offsets, tl.load(x + offsets, mask, 0.0).to(tl.float32) * opening, mask)


@triton.jit(do_not_specialize=["count"])
def gate_bwd_kernel(
    d_out, x, gate, d_x, d_gate, count, token_stride: tl.constexpr, head_stride: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    opening, offsets, mask = _open(gate, count, token_stride, head_stride, HEADS, DIM, ROWS, COLUMNS)
    d_values = tl.load(d_out + offsets, mask, 0.0).to(tl.float32) * opening
    tl.store(d_x + offsets, d_values, mask)
    tl.store(d_gate + offsets, d_values * tl.load(x + offsets, mask, 0.0).to(tl.float32) * (1 - opening), mask)


def _gate_tiles(gate: Tensor) -> tuple[tuple[int], tuple[int, ...], dict[str, int]]:
    (tokens, heads, dim), columns = gate.shape, tile_size(gate.shape[2])
    count, rows = tokens * heads, max(1, _TILE_ELEMENTS // columns)
    constants = {"HEADS": heads, "DIM": dim, "ROWS": rows, "COLUMNS": columns}
    return (cdiv(count, rows),), (count, *gate.stride()[:2]), constants


def gate_fwd(x: Tensor, gate: Tensor) -> Tensor:
    (grid, sizes, constants), out = _gate_tiles(gate), torch.empty_like(x)
    launch(gate_fwd_kernel, grid, x, gate, out, *sizes, **constants)
    return out


def gate_bwd(d_out: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    (grid, sizes, constants), d_x, d_gate = _gate_tiles(gate), torch.empty_like(x), gate.new_empty(gate.shape)
    launch(gate_bwd_kernel, grid, d_out.contiguous(), x, gate, d_x, d_gate, *sizes, **constants)
    return d_x, d_gate


@triton.jit
def _delta_gates(b, a, log_rates, step_bias, rows, heads, mask, b_stride, a_stride, HEADS: tl.constexpr):
    """beta, the log-decay, and that one's derivative by `a`."""
    beta = tl.sigmoid(tl.load(b + rows * b_stride + heads, mask, 0.0).to(tl.float32))
    z = tl.load(a + rows * a_stride + heads, mask, 0.0).to(tl.float32)
    z += tl.load(step_bias + heads, heads < HEADS, 0.0).to(tl.float32)
    rate = -tl.exp(tl.load(log_rates + heads, heads < HEADS, 0.0).to(tl.float32))
    return beta, rate * softplus(z), rate * tl.sigmoid(z)


@triton.jit(do_not_specialize=["count"])
def delta_gates_fwd_kernel(
    b, a, log_rates, step_bias, log_decay, beta, count, b_stride: tl.constexpr, a_stride: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    heads = tl.arange(0, COLUMNS)[None, :]
    mask = (rows < count) & (heads < HEADS)
    opening, decay, _ = _delta_gates(b, a, log_rates, step_bias, rows, heads, mask, b_stride, a_stride, HEADS)
    tl.store(log_decay + rows * HEADS + heads, decay, mask)
    tl.store(beta + rows * HEADS + heads, opening, mask)


@triton.jit(do_not_specialize=["count"])
def delta_gates_bwd_kernel(
    d_log_decay, d_beta, b, a, log_rates, step_bias, d_b, d_a, d_rates, d_biases, count,
    b_stride: tl.constexpr, a_stride: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program, heads = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    d_rate, d_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(program * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS).to(tl.int64))[:, None]
        mask, offsets = (rows < count) & (heads < HEADS), rows * HEADS + heads
        opening, decay, slope = _delta_gates(b, a, log_rates, step_bias, rows, heads, mask, b_stride, a_stride, HEADS)
        d_decay = tl.load(d_log_decay + offsets, mask, 0.0).to(tl.float32)
        tl.store(d_b + offsets, tl.load(d_beta + offsets, mask, 0.0).to(tl.float32) * opening * (1 - opening), mask)
        tl.store(d_a + offsets, d_decay * slope, mask)
        d_rate += d_decay * decay
        d_bias += d_decay * slope
    tl.store(d_rates + program * HEADS + heads, tl.sum(d_rate, 0)[None, :], heads < HEADS)
    tl.store(d_biases + program * HEADS + heads, tl.sum(d_bias, 0)[None, :], heads < HEADS)


def _delta_constants(b: Tensor, a: Tensor) -> dict[str, int]:
    columns = tile_size(b.shape[1])
    rows = max(1, _TILE_ELEMENTS // 4 // columns)  # a token has so few values that large tiles would not fill the card
    return {"b_stride": b.stride(0), "a_stride": a.stride(0), "HEADS": b.shape[1], "ROWS": rows, "COLUMNS": columns}


def delta_gates_fwd(b: Tensor, a: Tensor, log_rates: Tensor, step_bias: Tensor) -> tuple[Tensor, Tensor]:
    count, constants = b.shape[0], _delta_constants(b, a)
    log_decay, beta = a.new_empty(a.shape, dtype=torch.float32), b.new_empty(b.shape)
    grid = (cdiv(count, constants["ROWS"]),)
    launch(delta_gates_fwd_kernel, grid, b, a, log_rates, step_bias, log_decay, beta, count, **constants)
    return log_decay, beta


def delta_gates_bwd(
    d_log_decay: Tensor, d_beta: Tensor, b: Tensor, a: Tensor, log_rates: Tensor, step_bias: Tensor
) -> tuple[Tensor, ...]:
    (count, heads), constants = b.shape, _delta_constants(b, a)
    programs = summing_programs(b, cdiv(count, constants["ROWS"]), _WARPS)
    sums = (a.new_empty((programs, heads), dtype=torch.float32) for _ in range(2))
    gradients = b.new_empty(b.shape), a.new_empty(a.shape), *sums
    launch(
        delta_gates_bwd_kernel, (programs,), d_log_decay.contiguous(), d_beta.contiguous(), b, a, log_rates, step_bias,
        *gradients, count, **constants,
    )  # fmt: skip
    return gradients
