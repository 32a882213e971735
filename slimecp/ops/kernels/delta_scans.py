# mypy: disable-error-code="no-untyped-def"
"""The delta rule's kernels that carry a state along a span. delta_rule/torch_chunks.py states the formulas.

States are held transposed, [Dv, Dk], and one program owns BV of the rows. Each product then takes the previous one's
result from registers on its left, and a tile exactly as it lies in memory on its right. A summary is [Dv + Dk, Dk]:
the rows of B', then those of M'.

With CHANNELS, each key channel has its own decay, which no factor for a token can apply. Then q and k are the decayed
copies that kimi_prepare.py makes, and the keys that write lie after those that read.
"""

import triton
import triton.language as tl

from slimecp.ops.kernels.kimi_tiles import carries
from slimecp.ops.kernels.tiles import (
    CHUNK,
    LOG_DECAY,
    READ_K,
    READ_Q,
    WRITE_K,
    dot,
    factor,
    load_tile,
    square,
    store_tile,
)

# What a scan leaves behind.
SUMMARY = tl.constexpr(0)
OUTPUTS = tl.constexpr(1)
STATES = tl.constexpr(2)


@triton.jit
def _summary(summaries, gathered, link, head, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr):
    slot = tl.where(link < 0, -1 - link, link)
    return tl.where(link < 0, gathered, summaries) + (slot * HEADS + head) * ((DV + DK) * DK)


@triton.jit
def _fold(
    summaries, gathered, links, first, stop, head, rows, row_limit,
    HEADS: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, DV: tl.constexpr, REVERSE: tl.constexpr,
    OPERAND: tl.constexpr,
):  # fmt: skip
    """Rows of the composition of links[first:stop], which must not be empty."""
    dims = tl.arange(0, BK)
    state = load_tile(
        _summary(summaries, gathered, tl.load(links + first), head, HEADS, DK, DV), DK, rows, row_limit, dims, DK
    )
    for index in tl.range(first + 1, stop, num_stages=1, disable_licm=True):
        summary = _summary(summaries, gathered, tl.load(links + index), head, HEADS, DK, DV)
        transition = load_tile(summary + DV * DK, DK, dims, DK, dims, DK)
        if REVERSE:
            transition = tl.trans(transition)
        if OPERAND.is_fp32():
            state = dot(state, transition)
        else:
            # Rounding M would repeat its error at every link, so both factors are split into two halves.
            transition_high, state_high = transition.to(OPERAND), state.to(OPERAND)
            small = dot(state_high, (transition - transition_high).to(OPERAND))
            small = dot((state - state_high).to(OPERAND), transition_high, small)
            state = dot(state_high, transition_high, small)
        state += load_tile(summary, DK, rows, DV, dims, DK)  # last, as registers cannot hold it beside both factors
    return state


@triton.jit
def _scaled(x, factors, entry, ROW: tl.constexpr, CHANNELS: tl.constexpr):
    """x has a column for each token."""
    if not CHANNELS:
        x = x * tl.load(factor(factors, entry, ROW) + tl.arange(0, CHUNK))[None, :]
    return x


@triton.jit
def _carried(state, factors, entry, CHANNELS: tl.constexpr):
    """What is left of a state at the chunk's end."""
    if CHANNELS:
        left = tl.load(carries(factors, entry, state.shape[1]) + tl.arange(0, state.shape[1]))[None, :]
    else:
        left = tl.exp(tl.load(factor(factors, entry, LOG_DECAY) + (CHUNK - 1)))
    return state * left


@triton.jit
def merge_kernel(
    k, summaries, merges, links,
    HEADS: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr,
    REVERSE: tl.constexpr,
):  # fmt: skip
    """Composes the summaries of a block's spans into the one that other ranks receive. k only gives the dtype."""
    merge, head, first_row = merges + tl.program_id(0) // HEADS * 4, tl.program_id(0) % HEADS, tl.program_id(1) * BV
    slot, first, stop = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    row_limit = DV + DK * tl.load(merge + 3)
    if first_row >= row_limit:
        return
    rows = first_row + tl.arange(0, BV)
    state = _fold(
        summaries, summaries, links, first, stop, head, rows, row_limit, HEADS, DK, BK, DV, REVERSE, k.dtype.element_ty
    )
    store_tile(summaries + (slot * HEADS + head) * ((DV + DK) * DK), DK, rows, row_limit, tl.arange(0, BK), DK, state)


@triton.jit
def scan_fwd_kernel(
    q, k, v, inverses, scores, factors, spans, links, summaries, gathered, incoming, out, states,
    q_stride: tl.constexpr, k_stride: tl.constexpr, v_stride: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr,
    MODE: tl.constexpr, STAGES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """SUMMARY writes the span's summary. OUTPUTS writes O to `out`. STATES writes E there, and each chunk's state."""
    span, head, first_row = spans + tl.program_id(0) // HEADS * 7, tl.program_id(0) % HEADS, tl.program_id(1) * BV
    slot = tl.load(span + 3).to(tl.int32)
    earlier, later, links_end = tl.load(span + 4), tl.load(span + 5), tl.load(span + 6)
    tokens, dims, rows = tl.arange(0, CHUNK), tl.arange(0, BK), first_row + tl.arange(0, BV)
    dtype = k.dtype.element_ty
    own = (slot * HEADS + head).to(tl.int64)

    state = tl.zeros((BV, BK), tl.float32)
    if MODE == SUMMARY:
        if (later == links_end) | ((earlier == later) & (first_row >= DV)):
            return
        # M is what becomes of an identity state when all values are zero.
        state = tl.where(rows[:, None] - DV == dims[None, :], 1.0, state)
    elif earlier < later:
        if MODE == OUTPUTS:
            state = _fold(summaries, gathered, links, earlier, later, head, rows, DV, HEADS, DK, BK, DV, False, dtype)
            store_tile(incoming + own * (DV * DK), DK, rows, DV, dims, DK, state)
        else:
            state = load_tile(incoming + own * (DV * DK), DK, rows, DV, dims, DK)

    start, length, first_chunk = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    q += head // GROUP * DK
    k += head // GROUP * DK
    for step in tl.range(0, tl.cdiv(length, CHUNK).to(tl.int32), num_stages=STAGES):
        token, left = start + step * CHUNK, (length - step * CHUNK).to(tl.int32)
        entry = (first_chunk + step) * HEADS + head
        keys = load_tile(k + token * k_stride, k_stride, tokens, left, dims, DK)
        values = tl.trans(load_tile(v + token * v_stride + head * DV, v_stride, tokens, left, rows, DV))
        before = state.to(dtype)
        residual = values - _scaled(dot(before, tl.trans(keys)), factors, entry, READ_K, CHANNELS)
        error = dot(residual.to(dtype), tl.trans(tl.load(square(inverses, entry))))
        target = out + (token * HEADS + head) * DV
        if MODE == OUTPUTS:
            queries = load_tile(q + token * q_stride, q_stride, tokens, left, dims, DK)
            read = _scaled(dot(before, tl.trans(queries)), factors, entry, READ_Q, CHANNELS)
            read = dot(error.to(dtype), tl.trans(tl.load(square(scores, entry))), read)
            store_tile(target, HEADS * DV, tokens, left, rows, DV, tl.trans(read.to(dtype)))
        if MODE == STATES:
            store_tile(states + entry * (DV * DK), DK, rows, DV, dims, DK, before)
            store_tile(target, HEADS * DV, tokens, left, rows, DV, tl.trans(error.to(dtype)))
        written = _scaled(error, factors, entry, WRITE_K, CHANNELS)
        state = _carried(state, factors, entry, CHANNELS)
        if CHANNELS:
            keys = load_tile(k + token * k_stride + HEADS * DK, k_stride, tokens, left, dims, DK)
        state = dot(written.to(dtype), keys, state)

    if MODE == SUMMARY:
        store_tile(summaries + own * ((DV + DK) * DK), DK, rows, DV + DK, dims, DK, state)


@triton.jit
def scan_bwd_kernel(
    q, k, d_out, inverses, scores, factors, spans, links, summaries, gathered, d_v, d_states,
    q_stride: tl.constexpr, k_stride: tl.constexpr, d_out_stride: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr,
    MODE: tl.constexpr, STAGES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """SUMMARY writes the span's own gradient of its incoming state. STATES writes dV and each outgoing state's."""
    span, head = spans + tl.program_id(0) // HEADS * 7, tl.program_id(0) % HEADS
    start, length, first_chunk, slot = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    earlier, later, links_end = tl.load(span + 4), tl.load(span + 5), tl.load(span + 6)
    tokens, dims, rows = tl.arange(0, CHUNK), tl.arange(0, BK), tl.program_id(1) * BV + tl.arange(0, BV)
    dtype = k.dtype.element_ty

    d_state = tl.zeros((BV, BK), tl.float32)
    if MODE == SUMMARY:
        if earlier == later:
            return
    elif later < links_end:
        d_state = _fold(summaries, gathered, links, later, links_end, head, rows, DV, HEADS, DK, BK, DV, True, dtype)

    q += head // GROUP * DK
    k += head // GROUP * DK
    steps = tl.cdiv(length, CHUNK).to(tl.int32)
    for done in tl.range(0, steps, num_stages=STAGES):
        step = steps - 1 - done
        token, left = start + step * CHUNK, (length - step * CHUNK).to(tl.int32)
        entry = (first_chunk + step) * HEADS + head
        queries = load_tile(q + token * q_stride, q_stride, tokens, left, dims, DK)
        keys = load_tile(k + token * k_stride, k_stride, tokens, left, dims, DK)
        d_read = tl.trans(load_tile(d_out + token * d_out_stride + head * DV, d_out_stride, tokens, left, rows, DV))
        d_after = d_state.to(dtype)
        writers = load_tile(k + token * k_stride + HEADS * DK, k_stride, tokens, left, dims, DK) if CHANNELS else keys
        d_error = _scaled(dot(d_after, tl.trans(writers)), factors, entry, WRITE_K, CHANNELS)
        d_error = dot(d_read, tl.load(square(scores, entry)), d_error)
        d_values = dot(d_error.to(dtype), tl.load(square(inverses, entry)))
        if MODE == STATES:
            store_tile(d_states + entry * (DV * DK), DK, rows, DV, dims, DK, d_after)
            store_tile(
                d_v + (token * HEADS + head) * DV, HEADS * DV, tokens, left, rows, DV, tl.trans(d_values.to(dtype))
            )
        d_state = _carried(d_state, factors, entry, CHANNELS)
        d_state = dot(_scaled(d_read, factors, entry, READ_Q, CHANNELS).to(dtype), queries, d_state)
        d_state = dot(_scaled(-d_values, factors, entry, READ_K, CHANNELS).to(dtype), keys, d_state)

    if MODE == SUMMARY:
        store_tile(summaries + (slot * HEADS + head) * ((DV + DK) * DK), DK, rows, DV, dims, DK, d_state)
