# mypy: disable-error-code="no-untyped-def"
"""Retention's two kernels; retention/scan.py states the formulas.

No program holds a whole head, so heads may have any size. The sweep cuts the state into tiles, which do not interact,
and leaves the state that enters each chunk. The read then works on all chunks at once.
"""

import triton
import triton.language as tl

from slimecp.ops.kernels.tiles import dot, load_tile, store_tile


@triton.jit
def _decay(log_decay, tokens, length, RISING: tl.constexpr):
    """d^(i+1) or d^(length-1-i) for token i. Past the end it is finite, and meets zeros."""
    return tl.exp(log_decay * (tokens + 1 if RISING else tl.maximum(length - 1 - tokens, 0)))


@triton.jit
def sweep_kernel(
    keys, values, log_decays, spans, edges, states, key_stride: tl.constexpr, value_stride: tl.constexpr,
    HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    EDGE_ROW: tl.constexpr, STATE_ROW: tl.constexpr, CHUNK: tl.constexpr, REVERSE: tl.constexpr, SUMMARY: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """With SUMMARY, writes the span's last state to `edges`. Without, starts from `edges` and writes `states`."""
    # Neighbouring programs work on one head of one span, and so share its loads in the cache.
    across, down = (DV + BV - 1) // BV, (DK + BK - 1) // BK
    tile, job = tl.program_id(0) % (across * down), tl.program_id(0) // (across * down)
    span, head = spans + job // HEADS * 6, job % HEADS
    start, length, first_chunk, slot = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    receives, sends = tl.load(span + (5 if REVERSE else 4)), tl.load(span + (4 if REVERSE else 5))
    tokens = tl.arange(0, CHUNK)
    rows, columns = tile // across * BK + tl.arange(0, BK), tile % across * BV + tl.arange(0, BV)
    edge = edges + (slot * HEADS + head) * (DK * EDGE_ROW)
    log_decay = tl.load(log_decays + head)
    dtype: tl.constexpr = keys.dtype.element_ty

    state = tl.zeros((BK, BV), tl.float32)
    if SUMMARY:
        if sends == 0:
            return
    elif receives != 0:
        state = load_tile(edge, EDGE_ROW, rows, DK, columns, DV)

    steps = tl.cdiv(length, CHUNK).to(tl.int32)
    for done in tl.range(0, steps, num_stages=STAGES):
        step = steps - 1 - done if REVERSE else done
        token, size = start + step * CHUNK, tl.minimum(length - step * CHUNK, CHUNK).to(tl.int32)
        if not SUMMARY:
            entry = states + ((first_chunk + step) * HEADS + head) * (DK * STATE_ROW)
            store_tile(entry, STATE_ROW, rows, DK, columns, STATE_ROW, state.to(dtype))
        key = load_tile(keys + token * key_stride + head * DK, key_stride, tokens, size, rows, DK)
        value = load_tile(values + token * value_stride + head * DV, value_stride, tokens, size, columns, DV)
        written = tl.trans(key) * _decay(log_decay, tokens, size, REVERSE)[None, :]
        state = dot(written.to(dtype), value, state * tl.exp(log_decay * size))

    if SUMMARY:
        store_tile(edge, EDGE_ROW, rows, DK, columns, DV, state)


@triton.jit
def read_kernel(
    queries, matched, collected, log_decays, chunks, states, out,
    query_stride: tl.constexpr, matched_stride: tl.constexpr, collected_stride: tl.constexpr,
    HEADS: tl.constexpr, DQ: tl.constexpr, DO: tl.constexpr, BQ: tl.constexpr, BO: tl.constexpr,
    STATE_ROW: tl.constexpr, CHUNK: tl.constexpr, REVERSE: tl.constexpr, TRANSPOSED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One chunk of one head. The queries and `matched` are DQ wide; `collected` and the result are DO wide."""
    entry = tl.program_id(0).to(tl.int64)
    chunk, head = chunks + entry // HEADS * 2, entry % HEADS
    token, size = tl.load(chunk), tl.load(chunk + 1).to(tl.int32)
    tokens, log_decay = tl.arange(0, CHUNK), tl.load(log_decays + head)
    dtype: tl.constexpr = queries.dtype.element_ty
    queries += token * query_stride + head * DQ
    matched += token * matched_stride + head * DQ
    collected += token * collected_stride + head * DO
    states += entry * ((DO if TRANSPOSED else DQ) * STATE_ROW)

    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for step in tl.range(0, (DQ + BQ - 1) // BQ, num_stages=STAGES):
        dims = step * BQ + tl.arange(0, BQ)
        query = load_tile(queries, query_stride, tokens, size, dims, DQ)
        scores = dot(query, tl.trans(load_tile(matched, matched_stride, tokens, size, dims, DQ)), scores)
    distance = tokens[None, :] - tokens[:, None] if REVERSE else tokens[:, None] - tokens[None, :]
    weights = (scores * tl.exp(tl.where(distance >= 0, log_decay * distance, -float("inf")))).to(dtype)

    for part in tl.range(0, (DO + BO - 1) // BO, num_stages=1):
        columns = part * BO + tl.arange(0, BO)
        result = tl.zeros((CHUNK, BO), tl.float32)
        for step in tl.range(0, (DQ + BQ - 1) // BQ, num_stages=STAGES):
            dims = step * BQ + tl.arange(0, BQ)
            if TRANSPOSED:
                state = tl.trans(load_tile(states, STATE_ROW, columns, DO, dims, STATE_ROW))
            else:
                state = load_tile(states, STATE_ROW, dims, DQ, columns, STATE_ROW)
            result = dot(load_tile(queries, query_stride, tokens, size, dims, DQ), state, result)
        result *= _decay(log_decay, tokens, size, not REVERSE)[:, None]
        result = dot(weights, load_tile(collected, collected_stride, tokens, size, columns, DO), result)
        store_tile(out + (token * HEADS + head) * DO, HEADS * DO, tokens, size, columns, DO, result.to(dtype))
