# mypy: disable-error-code="no-untyped-def"
"""The gradients of the raw q and k, of g and of beta, from what the two scans left.

One program takes a chunk of one key head and sums over its value heads, BV of their columns at a time. It does so in
three loops, as the accumulators of one would not fit in registers. Per-head vectors are rows of [BG, CHUNK] tiles.
"""

import triton
import triton.language as tl

from slimecp.ops.kernels.tiles import CHUNK, K_SCALE, LOG_DECAY, Q_SCALE, dot, factor, load_tile, pair_decay, store_tile


@triton.jit
def _add_row(tile, index, row):
    return tile + tl.where(tl.arange(0, tile.shape[0])[:, None] == index, row[None, :], 0.0)


@triton.jit
def _without_component(gradient, x, inverse_norm):
    return gradient - x * (tl.sum(gradient * x, 1) * inverse_norm * inverse_norm)[:, None]


@triton.jit
def gradients_kernel(
    q, k, beta, d_out, d_v, errors, states, d_states, factors, chunks, d_q, d_k, d_g, d_beta,
    q_stride: tl.constexpr, k_stride: tl.constexpr, beta_stride: tl.constexpr, d_out_stride: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, DV: tl.constexpr,
    BV: tl.constexpr, BG: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    chunk, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, length = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1).to(tl.int32)
    tokens, dims, members = tl.arange(0, CHUNK), tl.arange(0, BK), tl.arange(0, BG)
    slices: tl.constexpr = (DV + BV - 1) // BV
    first_head = key_head * GROUP
    entry = chunk * HEADS + first_head
    beta += (start + tokens) * beta_stride + first_head
    d_out += start * d_out_stride + first_head * DV
    d_v += (start * HEADS + first_head) * DV
    errors += (start * HEADS + first_head) * DV
    queries = load_tile(q + start * q_stride + key_head * DK, q_stride, tokens, length, dims, DK)
    keys = load_tile(k + start * k_stride + key_head * DK, k_stride, tokens, length, dims, DK)
    q_scale = tl.load(factor(factors, entry, Q_SCALE) + tokens)
    k_scale = tl.load(factor(factors, entry, K_SCALE) + tokens)
    dtype = keys.dtype

    # Within the chunk.
    below = tokens[:, None] > tokens[None, :]
    qk = dot(queries, tl.trans(keys)) * q_scale[:, None] * k_scale[None, :]
    kk = dot(keys, tl.trans(keys)) * k_scale[:, None] * k_scale[None, :]
    d_qk, d_kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    no_rows = tl.zeros((BG, CHUNK), tl.float32)
    as_reader, as_writer, as_self = no_rows, no_rows, no_rows
    for step in tl.range(0, GROUP * slices, num_stages=STAGES):
        head, value_dims = step // slices, step % slices * BV + tl.arange(0, BV)
        strength = tl.load(beta + head, tokens < length, 0.0).to(tl.float32)[None, :]
        decay = pair_decay(tl.load(factor(factors, entry + head, LOG_DECAY) + tokens))
        error = tl.trans(load_tile(errors + head * DV, HEADS * DV, tokens, length, value_dims, DV))
        via_q = dot(load_tile(d_out + head * DV, d_out_stride, tokens, length, value_dims, DV), error) * decay
        via_k = dot(load_tile(d_v + head * DV, HEADS * DV, tokens, length, value_dims, DV), error)
        via_k = tl.where(below, -via_k * decay, 0.0)
        d_qk += via_q * strength
        d_kk += via_k * strength
        pairs = via_q * qk + via_k * kk
        # The diagonal has no decay. Left in, it would cancel and leave its rounding error in a small gradient.
        as_self = _add_row(as_self, head, tl.sum(tl.where(below, 0.0, pairs), 1))
        pairs = tl.where(below, pairs, 0.0)
        as_reader = _add_row(as_reader, head, tl.sum(pairs * strength, 1))
        as_writer = _add_row(as_writer, head, tl.sum(pairs, 0))
    queries_from_keys = (d_qk * k_scale[None, :]).to(dtype)
    keys_from_queries = tl.trans((d_qk * q_scale[:, None]).to(dtype))
    keys_from_keys = ((d_kk + tl.trans(d_kk)) * k_scale[None, :]).to(dtype)

    # The queries: through the state, then through their normalisation.
    d_queries = tl.zeros((CHUNK, BK), tl.float32)
    for step in tl.range(0, GROUP * slices, num_stages=1):
        head, value_dims = step // slices, step % slices * BV + tl.arange(0, BV)
        from_start = tl.exp(tl.load(factor(factors, entry + head, LOG_DECAY) + tokens))
        state = load_tile(states + (entry + head) * (DV * DK), DK, value_dims, DV, dims, DK)
        part = dot(load_tile(d_out + head * DV, d_out_stride, tokens, length, value_dims, DV), state)
        as_reader = _add_row(as_reader, head, tl.sum(part * queries, 1) * q_scale * from_start)
        d_queries += part * from_start[:, None]
    stride: tl.constexpr = HEADS // GROUP * DK
    d_queries = dot(queries_from_keys, keys, d_queries) * q_scale[:, None]
    d_queries = _without_component(d_queries, queries, q_scale * DK**0.5)
    store_tile(d_q + start * stride + key_head * DK, stride, tokens, length, dims, DK, d_queries)

    # The same for the keys, which both read the state and write to it.
    d_keys, to_state, carried = tl.zeros((CHUNK, BK), tl.float32), no_rows, tl.zeros((BG,), tl.float32)
    for step in tl.range(0, GROUP * slices, num_stages=1, disable_licm=True):
        head, value_dims = step // slices, step % slices * BV + tl.arange(0, BV)
        log_decay = factor(factors, entry + head, LOG_DECAY)
        total, last = tl.load(log_decay + tokens), tl.load(log_decay + (CHUNK - 1))
        from_start, to_end = tl.exp(total), tl.exp(last - total)
        state = load_tile(states + (entry + head) * (DV * DK), DK, value_dims, DV, dims, DK)
        d_after = load_tile(d_states + (entry + head) * (DV * DK), DK, value_dims, DV, dims, DK)
        carried += tl.where(members == head, tl.sum(tl.sum(state.to(tl.float32) * d_after, 1), 0) * tl.exp(last), 0.0)

        part = dot(load_tile(d_v + head * DV, HEADS * DV, tokens, length, value_dims, DV), state)
        as_reader = _add_row(as_reader, head, -tl.sum(part * keys, 1) * k_scale * from_start)
        d_keys -= part * from_start[:, None]
        part = dot(load_tile(errors + head * DV, HEADS * DV, tokens, length, value_dims, DV), d_after)
        to_state = _add_row(to_state, head, tl.sum(part * keys, 1) * k_scale * to_end)
        d_keys += part * (to_end * tl.load(beta + head, tokens < length, 0.0))[:, None]
    # Scaling each product apart stops Triton from chaining them in one warp group.
    d_keys = dot(keys_from_queries, queries, d_keys) * k_scale[:, None] + dot(keys_from_keys, keys) * k_scale[:, None]
    d_keys = _without_component(d_keys, keys, k_scale)
    store_tile(d_k + start * stride + key_head * DK, stride, tokens, length, dims, DK, d_keys)

    # A token's decay scales what is read from it onwards, what was written before it, and the carried state.
    real = (members < GROUP)[:, None] & (tokens < length)[None, :]
    strengths = tl.load(beta[None, :] + members[:, None], real, 0.0).to(tl.float32)
    written = tl.where(tokens[None, :] < length - 1, to_state * strengths, 0.0)
    d_decays = tl.cumsum(as_reader - as_writer * strengths, 1, reverse=True) + (tl.cumsum(written, 1) - written)
    offsets = (start + tokens[None, :]) * HEADS + first_head + members[:, None]
    tl.store(d_g + offsets, d_decays + carried[:, None], real)
    tl.store(d_beta + offsets, as_self + as_writer + to_state, real)
