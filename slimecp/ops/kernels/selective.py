# mypy: disable-error-code="no-untyped-def"
"""What the selective scan needs beside retention's kernels. selective/scan.py states the formulas."""

import triton
import triton.language as tl

from slimecp.ops.kernels.retention import LOG_DECAY, SLOPE, STEP, factor
from slimecp.ops.kernels.tiles import MIN_LOG_DECAY, dot, load_tile, store_tile

_RUN = tl.constexpr(2048)  # elements of a state


@triton.jit
def steps_kernel(
    dt, log_rates, step_bias, chunks, factors, dt_stride: tl.constexpr,
    HEADS: tl.constexpr, BH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The factors of one chunk, for BH heads."""
    chunk, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH + tl.arange(0, BH)
    token, size, tokens = tl.load(chunks + chunk * 2), tl.load(chunks + chunk * 2 + 1), tl.arange(0, CHUNK)
    z = load_tile(dt + token * dt_stride, dt_stride, tokens, size, heads, HEADS).to(tl.float32)
    z += tl.load(step_bias + heads, heads < HEADS, 0.0).to(tl.float32)[None, :]
    rate = -tl.exp(tl.load(log_rates + heads, heads < HEADS, 0.0).to(tl.float32))
    # Softplus. The quotient undoes the rounding of 1 + small, which would cost small steps their digits.
    small = tl.exp(-tl.abs(z))
    rounded = (1 + small) - 1
    step = tl.maximum(z, 0.0) + small * tl.where(rounded > 0, tl.log(1 + small) / tl.maximum(rounded, 1e-30), 1.0)
    step, slope = tl.where((tokens < size)[:, None], step, 0.0), tl.where(z > 0, 1.0, small) / (1 + small)
    total = tl.cumsum(tl.maximum(rate[None, :] * step, MIN_LOG_DECAY), 0)
    entries, mask = (chunk * HEADS + heads)[None, :], (heads < HEADS)[None, :]
    tl.store(factor(factors, entries, LOG_DECAY, CHUNK) + tokens[:, None], total, mask)
    tl.store(factor(factors, entries, STEP, CHUNK) + tokens[:, None], step, mask)
    tl.store(factor(factors, entries, SLOPE, CHUNK) + tokens[:, None], slope, mask)


@triton.jit
def fold_kernel(
    summaries, gathered, folds, links, edges, ROWS: tl.constexpr, DV: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    """A tile of the state that one span starts from. Its ROWS are those of all heads."""
    fold = folds + tl.program_id(0) * 3
    slot, first, stop = tl.load(fold), tl.load(fold + 1), tl.load(fold + 2)
    elements = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask, rows = elements < ROWS * DV, elements // DV
    state = tl.zeros((TILE,), tl.float32)
    for index in range(first, stop):
        link = tl.load(links + index)
        summary = tl.where(link < 0, gathered, summaries) + tl.where(link < 0, -1 - link, link) * (ROWS * (DV + 1))
        decay = tl.load(summary + rows * (DV + 1) + DV, mask & (index > first), 0.0)  # the first's may be unwritten
        state = state * decay + tl.load(summary + rows + elements, mask, 0.0)
    tl.store(edges + slot * (ROWS * DV) + elements, state, mask)


@triton.jit
def _load(start, stride, rows, row_limit, columns, column_limit):
    """As `load_tile`, for rows within one chunk or state. Their 32-bit offsets take half the registers."""
    mask = (rows < row_limit)[:, None] & (columns < column_limit)[None, :]
    return tl.load(start + (rows[:, None] * stride + columns[None, :]), mask, 0.0)


@triton.jit
def _times_state(
    rows, stride, state, tokens, size, columns, DK: tl.constexpr, BK: tl.constexpr, STATE_ROW: tl.constexpr
):  # fmt: skip
    """A chunk's queries or keys times some columns of a state."""
    result = tl.zeros((tokens.shape[0], columns.shape[0]), tl.float32)
    for first in tl.range(0, DK, BK, num_stages=1, disable_licm=True):
        dims = first + tl.arange(0, BK)
        tile = _load(rows, stride, tokens, size, dims, DK)
        result = dot(tile, _load(state, STATE_ROW, dims, DK, columns, STATE_ROW), result)
    return result


@triton.jit
def _through_states(
    result, rows, row_stride, states, factors, first_entry, tokens, size, dims,
    GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr, STATE_ROW: tl.constexpr,
    CHUNK: tl.constexpr, WRITTEN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Adds what the heads of a group send to their queries through S or, if WRITTEN, to their keys through dS."""
    parts: tl.constexpr = (DV + BV - 1) // BV
    for index in tl.range(0, GROUP * parts, num_stages=STAGES):
        member, columns = index // parts, index % parts * BV + tl.arange(0, BV)
        entry = first_entry + member
        totals = factor(factors, entry, LOG_DECAY, CHUNK)
        if WRITTEN:
            weight = tl.exp(tl.load(totals + (CHUNK - 1)) - tl.load(totals + tokens))
            weight *= tl.load(factor(factors, entry, STEP, CHUNK) + tokens)
        else:
            weight = tl.exp(tl.load(totals + tokens))
        tile = _load(rows + member * DV, row_stride, tokens, size, columns, DV)
        state = _load(states + entry * (DK * STATE_ROW), STATE_ROW, dims, DK, columns, STATE_ROW)
        result = dot((tile * weight[:, None]).to(tile.dtype), tl.trans(state), result)
    return result


@triton.jit
def selective_gradients_kernel(
    q, k, v, d_out, factors, log_rates, skips, chunks, states, d_states, d_q, d_k, d_v, d_dt, d_weights,
    q_stride: tl.constexpr, k_stride: tl.constexpr, v_stride: tl.constexpr, d_out_stride: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    STATE_ROW: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """All gradients of one chunk of one group. Squares have a row for each writer and a column for each reader."""
    program = tl.program_id(0).to(tl.int64)
    chunk, group = program // (HEADS // GROUP), program % (HEADS // GROUP)
    token, size = tl.load(chunks + chunk * 2), tl.load(chunks + chunk * 2 + 1).to(tl.int32)
    tokens = tl.arange(0, CHUNK)
    dtype: tl.constexpr = q.dtype.element_ty
    key_tiles: tl.constexpr = (DK + BK - 1) // BK
    value_tiles: tl.constexpr = (DV + BV - 1) // BV
    q += token * q_stride + group * DK
    k += token * k_stride + group * DK
    v += token * v_stride + group * (GROUP * DV)
    d_out += token * d_out_stride + group * (GROUP * DV)

    scores, d_scores = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for tile in tl.range(0, key_tiles, num_stages=1):
        dims = tile * BK + tl.arange(0, BK)
        keys = _load(k, k_stride, tokens, size, dims, DK)
        scores = dot(keys, tl.trans(_load(q, q_stride, tokens, size, dims, DK)), scores)

    for member in tl.range(0, GROUP, num_stages=1, disable_licm=True):
        entry, head = program * GROUP + member, group * GROUP + member
        totals = factor(factors, entry, LOG_DECAY, CHUNK)
        total, whole = tl.load(totals + tokens), tl.load(totals + (CHUNK - 1))
        step, skip = tl.load(factor(factors, entry, STEP, CHUNK) + tokens), tl.load(skips + head).to(tl.float32)
        state_at, d_state_at = states + entry * (DK * STATE_ROW), d_states + entry * (DK * STATE_ROW)

        d_pairs = tl.zeros((CHUNK, CHUNK), tl.float32)
        for part in tl.range(0, value_tiles, num_stages=1, disable_licm=True):
            columns = part * BV + tl.arange(0, BV)
            values = _load(v + member * DV, v_stride, tokens, size, columns, DV)
            d_read = _load(d_out + member * DV, d_out_stride, tokens, size, columns, DV)
            d_pairs = dot(values, tl.trans(d_read), d_pairs)
        own = tokens[:, None] == tokens[None, :]
        sums = d_weights + chunk * (3 * HEADS) + head
        tl.store(sums + 2 * HEADS, tl.sum(tl.sum(tl.where(own, d_pairs, 0.0), 1)))
        pairs = tl.exp(tl.where(tokens[:, None] <= tokens[None, :], total[None, :] - total[:, None], -float("inf")))
        weights = (scores * pairs).to(dtype)
        d_pairs *= pairs
        d_scores += d_pairs * step[:, None]
        d_pairs *= scores
        by_own = tl.sum(tl.where(own, d_pairs, 0.0), 1)
        d_pairs = tl.where(own, 0.0, d_pairs)
        by_write, d_total = tl.sum(d_pairs, 1), tl.sum(d_pairs * step[:, None], 0)

        for part in tl.range(0, value_tiles, num_stages=1, disable_licm=True):
            columns = part * BV + tl.arange(0, BV)
            d_written = _times_state(k, k_stride, d_state_at, tokens, size, columns, DK, BK, STATE_ROW)
            d_written *= tl.exp(whole - total)[:, None]
            by_write += tl.sum(d_written * _load(v + member * DV, v_stride, tokens, size, columns, DV), 1)
            d_read = _load(d_out + member * DV, d_out_stride, tokens, size, columns, DV)
            d_values = dot(weights, d_read, d_written) * step[:, None] + skip * d_read
            store_tile(d_v + (token * HEADS + head) * DV, HEADS * DV, tokens, size, columns, DV, d_values.to(dtype))

        by_read = tl.zeros((CHUNK,), tl.float32)
        for part in tl.range(0, value_tiles, num_stages=1, disable_licm=True):
            columns = part * BV + tl.arange(0, BV)
            read = _times_state(q, q_stride, state_at, tokens, size, columns, DK, BK, STATE_ROW)
            by_read += tl.sum(read * _load(d_out + member * DV, d_out_stride, tokens, size, columns, DV), 1)
        by_read *= tl.exp(total)
        carried = tl.zeros((_RUN,), tl.float32)
        for first in tl.range(0, DK * STATE_ROW, _RUN, num_stages=1):
            run = first + tl.arange(0, _RUN)
            state = tl.load(state_at + run, run < DK * STATE_ROW, 0.0).to(tl.float32)
            carried += state * tl.load(d_state_at + run, run < DK * STATE_ROW, 0.0).to(tl.float32)

        d_total += by_read - by_write * step
        d_decay = tl.sum(by_read) + tl.exp(whole) * tl.sum(carried) - (tl.cumsum(d_total, 0) - d_total)
        rate = -tl.exp(tl.load(log_rates + head).to(tl.float32))
        d_decay = tl.where((tokens < size) & (rate * step > MIN_LOG_DECAY), d_decay * rate, 0.0)
        d_input = (by_own + by_write + d_decay) * tl.load(factor(factors, entry, SLOPE, CHUNK) + tokens)
        tl.store(d_dt + (token + tokens) * HEADS + head, d_input, tokens < size)
        tl.store(sums, tl.sum(d_decay * step))
        tl.store(sums + HEADS, tl.sum(d_input))

    d_scores, row = d_scores.to(dtype), HEADS // GROUP * DK
    for tile in tl.range(0, key_tiles, num_stages=1):
        dims = tile * BK + tl.arange(0, BK)
        result = dot(d_scores, _load(q, q_stride, tokens, size, dims, DK))
        result = _through_states(
            result, v, v_stride, d_states, factors, program * GROUP, tokens, size, dims,
            GROUP, DK, DV, BV, STATE_ROW, CHUNK, True, STAGES,
        )  # fmt: skip
        store_tile(d_k + token * row + group * DK, row, tokens, size, dims, DK, result.to(dtype))
        result = dot(tl.trans(d_scores), _load(k, k_stride, tokens, size, dims, DK))
        result = _through_states(
            result, d_out, d_out_stride, states, factors, program * GROUP, tokens, size, dims,
            GROUP, DK, DV, BV, STATE_ROW, CHUNK, False, STAGES,
        )  # fmt: skip
        store_tile(d_q + token * row + group * DK, row, tokens, size, dims, DK, result.to(dtype))


@triton.jit(do_not_specialize=["count"])
def weight_sums_kernel(parts, d_rates, d_bias, d_skips, count, HEADS: tl.constexpr, ROWS: tl.constexpr):
    """Adds up one head's gradients over the chunks, in a fixed order, and rounds each to its weight's dtype."""
    head, kinds = tl.program_id(0), tl.arange(0, 4)
    sums = tl.zeros((ROWS, 4), tl.float32)
    for start in range(0, count, ROWS):
        sums += load_tile(parts + head, 3 * HEADS, start + tl.arange(0, ROWS), count, kinds * HEADS, 3 * HEADS)
    totals = tl.sum(sums, 0)
    tl.store(d_rates + head, tl.sum(tl.where(kinds == 0, totals, 0.0)))
    tl.store(d_bias + head, tl.sum(tl.where(kinds == 1, totals, 0.0)))
    tl.store(d_skips + head, tl.sum(tl.where(kinds == 2, totals, 0.0)))
