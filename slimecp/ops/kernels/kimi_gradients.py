# mypy: disable-error-code="no-untyped-def"
"""KDA's gradients, but for v's, from what the two scans left. One program takes a chunk of one head.

It finishes BC key channels at a time, so the sums over all channels must be known first. With unit q and k, each is
also a sum over the values:

    q . dq = o . do            beta dbeta = E . dv            k . dk = (2 E - v) . dv
"""

import triton
import triton.language as tl

from slimecp.ops.kernels.kimi_tiles import (
    LEVELS,
    carries,
    decay_over,
    edge_decays,
    log_decays,
    ones_where,
    parted_at,
    scales,
    to_cut,
)
from slimecp.ops.kernels.tiles import CHUNK, dot, load_tile, square, store_tile


@triton.jit
def kimi_gradients_kernel(
    q, k, a, b, log_rates, step_bias, chunks, v, d_out, read_q, errors, states, d_states, scores, factors,
    d_q, d_k, d_v, d_a, d_b, d_weights,
    q_stride: tl.constexpr, k_stride: tl.constexpr, a_stride: tl.constexpr, b_stride: tl.constexpr,
    v_stride: tl.constexpr, d_out_stride: tl.constexpr,
    HEADS: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, BC: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """A row of `d_weights` is the chunk's share for the step biases, and then for the rate."""
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, length = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1).to(tl.int32)
    tokens, value_dims, entry = tl.arange(0, CHUNK), tl.arange(0, BV), chunk * HEADS + head
    rows, columns, real = tokens[:, None], tokens[None, :], tokens < length
    dtype: tl.constexpr = k.dtype.element_ty
    narrow: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    first_row = start * HEADS + head
    states += entry * (DV * DK)
    d_states += entry * (DV * DK)
    d_weights += entry * (DK + 1)
    rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
    beta = tl.sigmoid(tl.load(b + (start + tokens) * b_stride + head, real, 0.0).to(tl.float32))
    q_scales, k_scales = scales(factors, entry, BK)
    q_scale, k_scale = tl.load(q_scales)[:, None], tl.load(k_scales)[:, None]

    d_read = load_tile(d_out + start * d_out_stride + head * DV, d_out_stride, tokens, length, value_dims, DV)
    d_values = load_tile(d_v + first_row * DV, HEADS * DV, tokens, length, value_dims, DV)
    error = load_tile(errors + first_row * DV, HEADS * DV, tokens, length, value_dims, DV)
    values = load_tile(v + start * v_stride + head * DV, v_stride, tokens, length, value_dims, DV)
    written = tl.sum(error.to(tl.float32) * d_values, 1)
    along_k = 2 * written - tl.sum(values.to(tl.float32) * d_values, 1)
    tl.store(d_b + first_row + tokens * HEADS, written * (1 - beta), real)

    d_scores = dot(d_read, tl.trans(error))
    along_q = tl.sum(d_scores * tl.load(square(scores, entry)), 1)
    for first in tl.range(0, DK, BC, disable_licm=True):
        dims = first + tl.arange(0, BC)
        readers = load_tile(read_q + start * (3 * HEADS * DK) + head * DK, 3 * HEADS * DK, tokens, length, dims, DK)
        along_q += tl.sum(dot(d_read, load_tile(states, DK, value_dims, DV, dims, DK)) * readers, 1)
    d_qk = tl.where(rows >= columns, d_scores * beta[None, :] * DK**-0.5, 0.0)
    own = tl.sum(tl.where(rows == columns, d_qk, 0.0), 1)[:, None]
    d_kk = tl.where(rows > columns, -dot(d_values, tl.trans(error)) * beta[None, :], 0.0)
    d_qk, d_kk = d_qk.to(dtype), (d_kk + tl.trans(d_kk)).to(dtype)

    d_rate = 0.0
    for first in tl.range(0, DK, BC, disable_licm=True):
        dims = first + tl.arange(0, BC)
        queries = load_tile(q + start * q_stride + head * DK, q_stride, tokens, length, dims, DK) * q_scale
        keys = load_tile(k + start * k_stride + head * DK, k_stride, tokens, length, dims, DK) * k_scale
        g, slope = log_decays(a + start * a_stride + head * DK, a_stride, rate, step_bias + head * DK, length, dims, DK)
        from_start, to_end = edge_decays(g)
        g = g.to(narrow)

        # Through the state. A token's decay scales what is read from it onwards, and what was written before it.
        state = load_tile(states, DK, value_dims, DV, dims, DK)
        d_after = load_tile(d_states, DK, value_dims, DV, dims, DK)
        carried = tl.sum(state.to(tl.float32) * d_after, 0) * tl.load(carries(factors, entry, BK) + dims)
        d_queries, d_keys = dot(d_read, state) * from_start * DK**-0.5, -dot(d_values, state) * from_start
        d_writers = dot(error, d_after) * to_end * beta[:, None]
        decayed = tl.where(rows < length - 1, d_writers * keys, 0.0)  # the last has no decay, and would only cancel
        d_g = tl.cumsum(d_queries * queries + d_keys * keys, 0, reverse=True) + (tl.cumsum(decayed, 0) - decayed)
        d_g += carried[None, :]
        d_queries += own * keys - along_q[:, None] * queries
        d_keys += d_writers + own * queries - along_k[:, None] * keys

        # Within the chunk.
        for level in tl.range(0, LEVELS, disable_licm=True):
            decay, parted = decay_over(to_cut(rows, columns, level), g), parted_at(level)
            via_q, at_cut = tl.where(parted, d_qk, 0.0).to(dtype), (keys * decay).to(dtype)
            to_queries = dot(via_q, at_cut) * decay
            to_keys = dot(tl.trans(via_q), (queries * decay).to(dtype))
            to_keys = dot(tl.where(parted, d_kk, 0.0).to(dtype), at_cut, to_keys) * decay
            d_queries += to_queries
            d_keys += to_keys
            d_exponent = (to_queries * queries + to_keys * keys).to(dtype)
            d_g = dot(ones_where(to_cut(columns, rows, level), dtype), d_exponent, d_g)

        d_g = tl.where(real[:, None] & (slope != 0), d_g, 0.0)  # the floor passes no gradient
        store_tile(d_q + first_row * DK, HEADS * DK, tokens, length, dims, DK, d_queries * q_scale)
        store_tile(d_k + first_row * DK, HEADS * DK, tokens, length, dims, DK, d_keys * k_scale)
        store_tile(d_a + first_row * DK, HEADS * DK, tokens, length, dims, DK, d_g * slope)
        tl.store(d_weights + dims, tl.sum(d_g * slope, 0), dims < DK)
        d_rate += tl.sum(tl.sum(d_g * g, 1), 0)
    tl.store(d_weights + DK, d_rate)
