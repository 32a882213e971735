# mypy: disable-error-code="no-untyped-def"
"""Building blocks that KDA's kernels share. kimi_delta/scan.py says what levels and windows are."""

import triton
import triton.language as tl

from slimecp.ops.kernels.tiles import CHUNK, MIN_LOG_DECAY, dot, load_tile, softplus

LEVELS = tl.constexpr(CHUNK.value.bit_length() - 1)


@triton.jit
def scales(factors, entry, BK: tl.constexpr):
    """Pointers to 1 / |q| and 1 / |k| of each token. They are zero past a short chunk's end."""
    first = factors + entry * (2 * CHUNK + BK) + tl.arange(0, CHUNK)
    return first, first + CHUNK


@triton.jit
def carries(factors, entry, BK: tl.constexpr):
    """Pointer to the start of the whole chunk's decay of each channel."""
    return factors + entry * (2 * CHUNK + BK) + 2 * CHUNK


@triton.jit
def log_decays(a, stride, rate, step_bias, length, dims, DK: tl.constexpr):
    """g, and its derivative in a."""
    tokens = tl.arange(0, CHUNK)
    z = load_tile(a, stride, tokens, length, dims, DK).to(tl.float32)
    z += tl.load(step_bias + dims, dims < DK, 0.0).to(tl.float32)[None, :]
    g = tl.where((tokens < length)[:, None], -rate * softplus(z), 0.0)
    floored = g < MIN_LOG_DECAY
    return tl.where(floored, MIN_LOG_DECAY, g), tl.where(floored, 0.0, -rate * tl.sigmoid(z))


@triton.jit
def to_cut(token, other, level):
    """Whether `other` is in the window between `token` and its cut."""
    half = 1 << level
    cut = (token | (half - 1)) ^ (token & half)  # the last token before it
    return (other > tl.minimum(token, cut)) & (other <= tl.maximum(token, cut))


@triton.jit
def parted_at(level):
    """The pairs of tokens, in either order."""
    halves = tl.arange(0, CHUNK) >> level
    return (halves ^ 1)[:, None] == halves[None, :]


@triton.jit
def edge_decays(g):
    """From the chunk's start to each token, and from there to its end."""
    return tl.exp(tl.cumsum(g, 0)), tl.exp(tl.cumsum(g, 0, reverse=True) - g)


@triton.jit
def ones_where(mask, DTYPE: tl.constexpr):
    return tl.where(mask, 1.0, 0.0).to(DTYPE)


@triton.jit
def decay_over(windows, g):
    """g may be fp16. Its terms share a sign, so their rounding moves the result by less than 2e-4."""
    return tl.exp(dot(ones_where(windows, g.dtype), g))
