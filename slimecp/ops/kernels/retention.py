# mypy: disable-error-code="no-untyped-def"
"""Retention's two kernels; retention/scan.py states the formulas.

No program holds a whole head, so heads may have any size. The sweep cuts the state into tiles, which do not interact,
and leaves the state that enters each chunk. The read then works on all chunks at once.

With PER_TOKEN they serve the selective scan. `decays` then holds rows of factors and not a constant for each head, and
GROUP heads of values share a head of queries and keys.
"""

import triton
import triton.language as tl

from slimecp.ops.kernels.tiles import dot, load_tile, store_tile

# Per chunk and head, fp32 rows of one number per token. Past a short chunk's end, a token has a step of zero.
LOG_DECAY = tl.constexpr(0)  # G, the running sum within the chunk
STEP = tl.constexpr(1)
SLOPE = tl.constexpr(2)  # the step's derivative by its input
FACTORS = tl.constexpr(3)


@triton.jit
def factor(factors, entry, ROW: tl.constexpr, CHUNK: tl.constexpr):
    """Pointer to the start of one row of factors."""
    return factors + (entry * FACTORS + ROW) * CHUNK


@triton.jit
def _decay(log_decay, tokens, length, RISING: tl.constexpr):
    """d^(i+1) or d^(length-1-i) for token i. Past the end it is finite, and meets zeros."""
    return tl.exp(log_decay * (tokens + 1 if RISING else tl.maximum(length - 1 - tokens, 0)))


@triton.jit
def sweep_kernel(
    keys, values, decays, spans, edges, states, key_stride: tl.constexpr, value_stride: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    EDGE_ROW: tl.constexpr, STATE_ROW: tl.constexpr, CHUNK: tl.constexpr, REVERSE: tl.constexpr, SUMMARY: tl.constexpr,
    PER_TOKEN: tl.constexpr, STAGES: tl.constexpr,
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
    log_decay = 0.0 if PER_TOKEN else tl.load(decays + head)  # with PER_TOKEN, of the whole span so far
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
        entry = (first_chunk + step) * HEADS + head
        if not SUMMARY:
            store_tile(states + entry * (DK * STATE_ROW), STATE_ROW, rows, DK, columns, STATE_ROW, state.to(dtype))
        key = load_tile(keys + token * key_stride + head // GROUP * DK, key_stride, tokens, size, rows, DK)
        value = load_tile(values + token * value_stride + head * DV, value_stride, tokens, size, columns, DV)
        if PER_TOKEN:
            totals = factor(decays, entry, LOG_DECAY, CHUNK)
            total, whole = tl.load(totals + tokens), tl.load(totals + (CHUNK - 1))
            if REVERSE:
                weight = tl.exp(total)
            else:
                weight = tl.exp(whole - total) * tl.load(factor(decays, entry, STEP, CHUNK) + tokens)
            log_decay += whole
        else:
            weight, whole = _decay(log_decay, tokens, size, REVERSE), log_decay * size
        state = dot((tl.trans(key) * weight[None, :]).to(dtype), value, state * tl.exp(whole))

    if SUMMARY:
        store_tile(edge, EDGE_ROW, rows, DK, columns, DV, state)
        if PER_TOKEN and not REVERSE:
            tl.store(edge + rows * EDGE_ROW + DV, tl.exp(log_decay), (rows < DK) & (tile % across == 0))


@triton.jit
def read_kernel(
    queries, matched, collected, decays, skips, chunks, states, out,
    query_stride: tl.constexpr, matched_stride: tl.constexpr, collected_stride: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DQ: tl.constexpr, DO: tl.constexpr, BQ: tl.constexpr, BO: tl.constexpr,
    STATE_ROW: tl.constexpr, CHUNK: tl.constexpr, REVERSE: tl.constexpr, TRANSPOSED: tl.constexpr,
    PER_TOKEN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One chunk of one head of queries. They and `matched` are DQ wide; `collected` and the result are DO wide."""
    tl.static_assert(not (PER_TOKEN and (REVERSE or TRANSPOSED)), "selective.py has that backward pass")
    program = tl.program_id(0).to(tl.int64)
    chunk, query_head = chunks + program // (HEADS // GROUP) * 2, program % (HEADS // GROUP)
    token, size = tl.load(chunk), tl.load(chunk + 1).to(tl.int32)
    tokens = tl.arange(0, CHUNK)
    dtype: tl.constexpr = queries.dtype.element_ty
    queries += token * query_stride + query_head * DQ
    matched += token * matched_stride + query_head * DQ

    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for step in tl.range(0, (DQ + BQ - 1) // BQ, num_stages=STAGES):
        dims = step * BQ + tl.arange(0, BQ)
        query = load_tile(queries, query_stride, tokens, size, dims, DQ)
        scores = dot(query, tl.trans(load_tile(matched, matched_stride, tokens, size, dims, DQ)), scores)
    distance = tokens[None, :] - tokens[:, None] if REVERSE else tokens[:, None] - tokens[None, :]

    for member in tl.range(0, GROUP, num_stages=1):
        entry, head = program * GROUP + member, query_head * GROUP + member
        own_values = collected + token * collected_stride + head * DO
        own_state = states + entry * ((DO if TRANSPOSED else DQ) * STATE_ROW)
        if PER_TOKEN:
            total = tl.load(factor(decays, entry, LOG_DECAY, CHUNK) + tokens)
            pairs = tl.exp(tl.where(distance >= 0, total[:, None] - total[None, :], -float("inf")))
            pairs *= tl.load(factor(decays, entry, STEP, CHUNK) + tokens)[None, :]
        else:
            log_decay = tl.load(decays + head)
            pairs = tl.exp(tl.where(distance >= 0, log_decay * distance, -float("inf")))
        weights = (scores * pairs).to(dtype)

        for part in tl.range(0, (DO + BO - 1) // BO, num_stages=1):
            columns = part * BO + tl.arange(0, BO)
            result = tl.zeros((CHUNK, BO), tl.float32)
            for step in tl.range(0, (DQ + BQ - 1) // BQ, num_stages=STAGES):
                dims = step * BQ + tl.arange(0, BQ)
                if TRANSPOSED:
                    state = tl.trans(load_tile(own_state, STATE_ROW, columns, DO, dims, STATE_ROW))
                else:
                    state = load_tile(own_state, STATE_ROW, dims, DQ, columns, STATE_ROW)
                result = dot(load_tile(queries, query_stride, tokens, size, dims, DQ), state, result)
            result *= (tl.exp(total) if PER_TOKEN else _decay(log_decay, tokens, size, not REVERSE))[:, None]
            values = load_tile(own_values, collected_stride, tokens, size, columns, DO)
            result = dot(weights, values, result)
            if PER_TOKEN:
                result += tl.load(skips + head).to(tl.float32) * values
            store_tile(out + (token * HEADS + head) * DO, HEADS * DO, tokens, size, columns, DO, result.to(dtype))
