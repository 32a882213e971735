# mypy: disable-error-code="no-untyped-def"
"""The delta rule's kernels that treat all chunks at once. delta_rule/torch_chunks.py states the formulas.

One program takes a chunk of one key head and loops over its value heads, so q and k are read once.
"""

import triton
import triton.language as tl

from slimecp.ops.kernels.tiles import (
    CHUNK,
    LOG_DECAY,
    MIN_LOG_DECAY,
    READ_K,
    READ_Q,
    WRITE_K,
    dot,
    factor,
    inverse_norm,
    load_tile,
    pair_decay,
    square,
    store_tile,
)


@triton.jit
def _invert(lower, OPERAND: tl.constexpr):
    """(I + lower)^-1 by doubling the inverted diagonal blocks: [[A, 0], [C, B]]^-1 has -B^-1 C A^-1 in its corner.

    Unlike a power series this never forms large terms, so repeated keys do it no harm.
    """
    tokens = tl.arange(0, CHUNK)
    apart = tokens[:, None] ^ tokens[None, :]
    negated = (-lower).to(OPERAND)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, 6):
        blocks = inverse.to(OPERAND)
        corners = tl.where(apart >> level == 1, negated, 0.0).to(OPERAND)
        inverse = dot(dot(blocks, corners).to(OPERAND), blocks, inverse)
    return inverse


@triton.jit
def prepare_kernel(
    q, k, g, beta, chunks, inverses, scores, factors, q_stride, k_stride, g_stride, beta_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Everything that does not depend on the state: norms, decay sums, the triangular inverse and the scores."""
    chunk, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, length = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1).to(tl.int32)
    tokens, dims = tl.arange(0, CHUNK), tl.arange(0, BK)
    real = tokens < length
    queries = load_tile(q + start * q_stride + key_head * DK, q_stride, tokens, length, dims, DK)
    keys = load_tile(k + start * k_stride + key_head * DK, k_stride, tokens, length, dims, DK)
    q_scale = tl.where(real, inverse_norm(queries) * DK**-0.5, 0.0)
    k_scale = tl.where(real, inverse_norm(keys), 0.0)
    qk = dot(queries, tl.trans(keys)) * q_scale[:, None] * k_scale[None, :]
    kk = dot(keys, tl.trans(keys)) * k_scale[:, None] * k_scale[None, :]
    kk = tl.where(tokens[:, None] > tokens[None, :], kk, 0.0)

    for head in range(key_head * GROUP, (key_head + 1) * GROUP):
        entry = chunk * HEADS + head
        strength = tl.load(beta + (start + tokens) * beta_stride + head, real, 0.0).to(tl.float32)
        log_decay = tl.load(g + (start + tokens) * g_stride + head, real, 0.0).to(tl.float32)
        total = tl.cumsum(tl.where(log_decay < MIN_LOG_DECAY, MIN_LOG_DECAY, log_decay), 0)
        last = tl.sum(tl.where(tokens == CHUNK - 1, total, 0.0), 0)
        tl.store(factor(factors, entry, READ_K) + tokens, tl.exp(total) * k_scale)
        tl.store(factor(factors, entry, READ_Q) + tokens, tl.exp(total) * q_scale)
        tl.store(factor(factors, entry, WRITE_K) + tokens, strength * tl.exp(last - total) * k_scale)
        tl.store(factor(factors, entry, LOG_DECAY) + tokens, total)
        # Without the decay, which is applied afterwards, the entries are of order 1 and suit fp16's finer steps.
        inverse = _invert(kk * strength[None, :], tl.float32 if keys.dtype == tl.float32 else tl.float16)
        decay = pair_decay(total)
        tl.store(square(inverses, entry), inverse * decay)
        tl.store(square(scores, entry), qk * decay * strength[None, :])


@triton.jit
def gradients_kernel(
    q, k, beta, d_out, d_v, errors, states, d_states, factors, chunks, d_q, d_k, d_g, d_beta,
    q_stride, k_stride, beta_stride, d_out_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, DV: tl.constexpr,
    BV: tl.constexpr, BG: tl.constexpr,
):  # fmt: skip
    """The gradients of the raw q and k, of g and of beta, from what the two scans left."""
    chunk, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, length = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1).to(tl.int32)
    tokens, dims, value_dims, members = tl.arange(0, CHUNK), tl.arange(0, BK), tl.arange(0, BV), tl.arange(0, BG)
    real = tokens < length
    queries = load_tile(q + start * q_stride + key_head * DK, q_stride, tokens, length, dims, DK)
    keys = load_tile(k + start * k_stride + key_head * DK, k_stride, tokens, length, dims, DK)
    dtype = keys.dtype
    q_scale, k_scale = inverse_norm(queries) * DK**-0.5, inverse_norm(keys)
    beta += (start + tokens) * beta_stride
    d_out += start * d_out_stride
    d_v += start * (HEADS * DV)
    errors += start * (HEADS * DV)

    # Within the chunk.
    below = tokens[:, None] > tokens[None, :]
    qk = dot(queries, tl.trans(keys)) * q_scale[:, None] * k_scale[None, :]
    kk = dot(keys, tl.trans(keys)) * k_scale[:, None] * k_scale[None, :]
    d_qk, d_kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    d_totals, d_strengths = tl.zeros((BG, CHUNK), tl.float32), tl.zeros((BG, CHUNK), tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        strength = tl.load(beta + head, real, 0.0).to(tl.float32)
        decay = pair_decay(tl.load(factor(factors, chunk * HEADS + head, LOG_DECAY) + tokens))
        error = tl.trans(load_tile(errors + head * DV, HEADS * DV, tokens, length, value_dims, DV))
        via_q = dot(load_tile(d_out + head * DV, d_out_stride, tokens, length, value_dims, DV), error) * decay
        via_k = dot(load_tile(d_v + head * DV, HEADS * DV, tokens, length, value_dims, DV), error)
        via_k = tl.where(below, -via_k * decay, 0.0)
        d_qk += via_q * strength[None, :]
        d_kk += via_k * strength[None, :]
        pairs = via_q * qk + via_k * kk
        d_strengths = tl.where(members[:, None] == member, tl.sum(pairs, 0)[None, :], d_strengths)
        pairs = tl.where(below, pairs * strength[None, :], 0.0)  # the diagonal would only leave its rounding error
        d_totals = tl.where(members[:, None] == member, (tl.sum(pairs, 1) - tl.sum(pairs, 0))[None, :], d_totals)
    d_queries = dot(tl.trans(keys), tl.trans((d_qk * k_scale[None, :]).to(dtype)))
    d_keys = dot(tl.trans(queries), (d_qk * q_scale[:, None]).to(dtype))
    d_keys = dot(tl.trans(keys), ((d_kk + tl.trans(d_kk)) * k_scale[:, None]).to(dtype), d_keys)

    # Through the state. Tiles are [Dk, tokens] here, which gives each of two warp groups its own rows.
    queries, keys = tl.trans(queries), tl.trans(keys)
    for member in range(GROUP):
        head = key_head * GROUP + member
        entry = chunk * HEADS + head
        strength = tl.load(beta + head, real, 0.0).to(tl.float32)
        total = tl.load(factor(factors, entry, LOG_DECAY) + tokens)
        last = tl.load(factor(factors, entry, LOG_DECAY) + (CHUNK - 1))
        from_start, to_end = tl.exp(total), tl.exp(last - total)
        state = load_tile(states + entry * (DV * DK), DK, value_dims, DV, dims, DK)
        d_after = load_tile(d_states + entry * (DV * DK), DK, value_dims, DV, dims, DK)
        carried = tl.sum(tl.sum(state.to(tl.float32) * d_after.to(tl.float32), 1), 0) * tl.exp(last)

        rows = load_tile(d_out + head * DV, d_out_stride, tokens, length, value_dims, DV)
        part = dot(tl.trans(state), tl.trans(rows))
        d_total = tl.sum(part * queries, 0) * q_scale
        d_queries += part * from_start[None, :]
        rows = load_tile(d_v + head * DV, HEADS * DV, tokens, length, value_dims, DV)
        part = dot(tl.trans(state), tl.trans(rows))
        d_total = (d_total - tl.sum(part * keys, 0) * k_scale) * from_start
        d_keys -= part * from_start[None, :]
        rows = load_tile(errors + head * DV, HEADS * DV, tokens, length, value_dims, DV)
        part = dot(tl.trans(d_after), tl.trans(rows))
        d_strength = tl.sum(part * keys, 0) * k_scale * to_end
        d_keys += part * (strength * to_end)[None, :]

        # A token's decay scales what is read from it onwards, what was written before it, and the carried state.
        d_total += tl.sum(tl.where(members[:, None] == member, d_totals, 0.0), 0)
        written = tl.where(tokens < length - 1, d_strength * strength, 0.0)
        d_decay = tl.cumsum(d_total, 0, reverse=True) + (tl.cumsum(written, 0) - written) + carried
        d_strength += tl.sum(tl.where(members[:, None] == member, d_strengths, 0.0), 0)
        tl.store(d_g + (start + tokens) * HEADS + head, d_decay, real)
        tl.store(d_beta + (start + tokens) * HEADS + head, d_strength, real)

    # Through the normalisation.
    stride: tl.constexpr = HEADS // GROUP * DK
    along = tl.sum(d_queries * queries, 0) * q_scale * q_scale * DK
    d_queries = (d_queries - queries * along[None, :]) * q_scale[None, :]
    store_tile(d_q + start * stride + key_head * DK, stride, tokens, length, dims, DK, tl.trans(d_queries))
    along = tl.sum(d_keys * keys, 0) * k_scale * k_scale
    d_keys = (d_keys - keys * along[None, :]) * k_scale[None, :]
    store_tile(d_k + start * stride + key_head * DK, stride, tokens, length, dims, DK, tl.trans(d_keys))
