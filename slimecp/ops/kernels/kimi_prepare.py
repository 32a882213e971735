# mypy: disable-error-code="no-untyped-def"
"""KDA's terms that do not depend on the state. One program takes a chunk of one head, BC channels at a time."""

import triton
import triton.language as tl

from slimecp.ops.kernels.delta_prepare import invert
from slimecp.ops.kernels.kimi_tiles import (
    LEVELS,
    carries,
    decay_over,
    edge_decays,
    log_decays,
    parted_at,
    scales,
    to_cut,
)
from slimecp.ops.kernels.tiles import CHUNK, dot, inverse_norm, load_tile, square, store_tile


@triton.jit
def kimi_prepare_kernel(
    q, k, a, b, log_rates, step_bias, chunks, decayed, inverses, scores, factors,
    q_stride: tl.constexpr, k_stride: tl.constexpr, a_stride: tl.constexpr, b_stride: tl.constexpr,
    HEADS: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, BC: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Writes `decayed` [T, 3, H, Dk]: the queries and keys that read the state, and the keys that write to it.

    PAIRS also writes what is saved for backward: the inverses, scores and factors.
    """
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, length = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1).to(tl.int32)
    tokens, entry = tl.arange(0, CHUNK), chunk * HEADS + head
    rows, columns, real = tokens[:, None], tokens[None, :], tokens < length
    width: tl.constexpr = HEADS * DK
    narrow: tl.constexpr = tl.float32 if k.dtype.element_ty == tl.float32 else tl.float16  # unit keys suit fp16
    q += start * q_stride + head * DK
    k += start * k_stride + head * DK
    a += start * a_stride + head * DK
    decayed += start * (3 * width) + head * DK
    rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
    beta = tl.sigmoid(tl.load(b + (start + tokens) * b_stride + head, real, 0.0).to(tl.float32))
    q_scales, k_scales = scales(factors, entry, BK)
    if PAIRS:
        q_scale = tl.where(real, inverse_norm(load_tile(q, q_stride, tokens, length, tl.arange(0, BK), DK)), 0.0)
        k_scale = tl.where(real, inverse_norm(load_tile(k, k_stride, tokens, length, tl.arange(0, BK), DK)), 0.0)
        tl.store(q_scales, q_scale)
        tl.store(k_scales, k_scale)
    else:
        q_scale, k_scale = tl.load(q_scales), tl.load(k_scales)

    qk, kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for first in tl.range(0, BK, BC, disable_licm=True):
        dims = first + tl.arange(0, BC)
        queries = load_tile(q, q_stride, tokens, length, dims, DK) * q_scale[:, None]
        keys = load_tile(k, k_stride, tokens, length, dims, DK) * k_scale[:, None]
        wide_g, _ = log_decays(a, a_stride, rate, step_bias + head * DK, length, dims, DK)
        g = wide_g.to(narrow)
        from_start, to_end = edge_decays(wide_g)
        store_tile(decayed, 3 * width, tokens, length, dims, DK, queries * from_start * DK**-0.5)
        store_tile(decayed + width, 3 * width, tokens, length, dims, DK, keys * from_start)
        store_tile(decayed + 2 * width, 3 * width, tokens, length, dims, DK, keys * to_end * beta[:, None])
        if PAIRS:
            tl.store(carries(factors, entry, BK) + dims, tl.exp(tl.sum(wide_g, 0)))
            qk += tl.where(rows == columns, tl.sum(queries * keys, 1)[:, None], 0.0)
            for level in tl.range(0, LEVELS, disable_licm=True):
                decay, parted = decay_over(to_cut(rows, columns, level), g), parted_at(level)
                at_cut = (keys * decay).to(narrow)
                qk += tl.where(parted, dot((queries * decay).to(narrow), tl.trans(at_cut)), 0.0)
                kk += tl.where(parted, dot(at_cut, tl.trans(at_cut)), 0.0)

    if PAIRS:
        tl.store(square(scores, entry), tl.where(rows >= columns, qk * beta[None, :] * DK**-0.5, 0.0))
        tl.store(square(inverses, entry), invert(tl.where(rows > columns, kk * beta[None, :], 0.0), narrow))
