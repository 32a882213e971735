# mypy: disable-error-code="no-untyped-def"
"""The delta rule's terms that do not depend on the state. delta_rule/torch_chunks.py states the formulas.

One program takes a chunk of one key head and loops over its value heads, so q and k are read once.
"""

import triton
import triton.language as tl

from slimecp.ops.kernels.tiles import (
    CHUNK,
    K_SCALE,
    LOG_DECAY,
    MIN_LOG_DECAY,
    Q_SCALE,
    READ_K,
    READ_Q,
    WRITE_K,
    dot,
    factor,
    inverse_norm,
    load_tile,
    pair_decay,
    square,
)


@triton.jit
def invert(lower, OPERAND: tl.constexpr):
    """(I + lower)^-1 by doubling the inverted diagonal blocks: [[A, 0], [C, B]]^-1 has -B^-1 C A^-1 in its corner.

    Unlike a power series this never forms large terms, so repeated keys do it no harm.
    """
    tokens = tl.arange(0, CHUNK)
    apart = tokens[:, None] ^ tokens[None, :]
    negated = (-lower).to(OPERAND)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        blocks = inverse.to(OPERAND)
        corners = tl.where(apart >> level == 1, negated, 0.0).to(OPERAND)
        inverse = dot(dot(blocks, corners).to(OPERAND), blocks, inverse)
    return inverse


@triton.jit
def prepare_kernel(
    q, k, g, beta, chunks, inverses, scores, factors,
    q_stride: tl.constexpr, k_stride: tl.constexpr, g_stride: tl.constexpr, beta_stride: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr,
    KEYS: tl.constexpr = True, QUERIES: tl.constexpr = True,
):  # fmt: skip
    """KEYS writes what carries the state along. QUERIES writes what only the outputs need."""
    chunk, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, length = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1).to(tl.int32)
    tokens, dims = tl.arange(0, CHUNK), tl.arange(0, BK)
    real, first = tokens < length, chunk * HEADS + key_head * GROUP
    keys = load_tile(k + start * k_stride + key_head * DK, k_stride, tokens, length, dims, DK)
    k_scale = tl.where(real, inverse_norm(keys), 0.0)
    # Until the decay is applied, entries are of order 1 and suit fp16, whose steps are finer than bf16's.
    narrow: tl.constexpr = tl.float32 if keys.dtype == tl.float32 else tl.float16
    if QUERIES:
        queries = load_tile(q + start * q_stride + key_head * DK, q_stride, tokens, length, dims, DK)
        q_scale = tl.where(real, inverse_norm(queries) * DK**-0.5, 0.0)
        qk = (dot(queries, tl.trans(keys)) * q_scale[:, None] * k_scale[None, :]).to(narrow)
        tl.store(factor(factors, first, Q_SCALE) + tokens, q_scale)
    if KEYS:
        kk = dot(keys, tl.trans(keys)) * k_scale[:, None] * k_scale[None, :]
        kk = tl.where(tokens[:, None] > tokens[None, :], kk, 0.0).to(narrow)
        tl.store(factor(factors, first, K_SCALE) + tokens, k_scale)

    for head in tl.range(key_head * GROUP, (key_head + 1) * GROUP, disable_licm=True):
        entry = chunk * HEADS + head
        strength = tl.load(beta + (start + tokens) * beta_stride + head, real, 0.0).to(tl.float32)
        log_decay = tl.load(g + (start + tokens) * g_stride + head, real, 0.0).to(tl.float32)
        total = tl.cumsum(tl.where(log_decay < MIN_LOG_DECAY, MIN_LOG_DECAY, log_decay), 0)
        if KEYS:
            last = tl.sum(tl.where(tokens == CHUNK - 1, total, 0.0), 0)
            tl.store(factor(factors, entry, READ_K) + tokens, tl.exp(total) * k_scale)
            tl.store(factor(factors, entry, WRITE_K) + tokens, strength * tl.exp(last - total) * k_scale)
            tl.store(factor(factors, entry, LOG_DECAY) + tokens, total)
            inverse = invert(kk * strength[None, :], narrow)
        decay = pair_decay(total)
        if KEYS:
            tl.store(square(inverses, entry), inverse * decay)
        if QUERIES:
            tl.store(factor(factors, entry, READ_Q) + tokens, tl.exp(total) * q_scale)
            tl.store(square(scores, entry), qk * decay * strength[None, :])
