# mypy: disable-error-code="no-untyped-def"
"""Constants and building blocks that the delta rule's kernels share."""

import triton
import triton.language as tl

from slimecp.ops import constants

CHUNK = tl.constexpr(64)
NORM_EPS = tl.constexpr(constants.NORM_EPS)
MIN_LOG_DECAY = tl.constexpr(constants.MIN_LOG_DECAY)

# Per chunk and value head, fp32 rows of one number per token. The first three multiply products of the raw q and k,
# so normalised copies never exist, and they are zero past a short chunk's end.
READ_K = tl.constexpr(0)  # exp(G) / |k|
READ_Q = tl.constexpr(1)  # exp(G) / (|q| sqrt(Dk))
WRITE_K = tl.constexpr(2)  # beta exp(G_last - G) / |k|
LOG_DECAY = tl.constexpr(3)  # G
Q_SCALE = tl.constexpr(4)  # 1 / (|q| sqrt(Dk))
K_SCALE = tl.constexpr(5)  # 1 / |k|
FACTORS = tl.constexpr(6)


@triton.jit
def dot(a, b, accumulator=None):
    """16-bit operands multiply as they are; fp32 ones keep fp32 accuracy."""
    return tl.dot(a, b, accumulator, input_precision="tf32x3")


@triton.jit
def load_tile(start, stride, rows, row_limit, columns, column_limit):
    mask = (rows < row_limit)[:, None] & (columns < column_limit)[None, :]
    return tl.load(start + (rows.to(tl.int64) * stride)[:, None] + columns[None, :], mask, 0.0)


@triton.jit
def store_tile(start, stride, rows, row_limit, columns, column_limit, tile):
    mask = (rows < row_limit)[:, None] & (columns < column_limit)[None, :]
    tl.store(start + (rows.to(tl.int64) * stride)[:, None] + columns[None, :], tile, mask)


@triton.jit
def square(matrices, entry):
    """Pointers to one CHUNK x CHUNK matrix."""
    tokens = tl.arange(0, CHUNK)
    return matrices + entry * (CHUNK * CHUNK) + (tokens[:, None] * CHUNK + tokens[None, :])


@triton.jit
def factor(factors, entry, ROW: tl.constexpr):
    """Pointer to the start of one row of factors."""
    return factors + (entry * FACTORS + ROW) * CHUNK


@triton.jit
def inverse_norm(x):
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + NORM_EPS)


@triton.jit
def pair_decay(total):
    """exp(G_i - G_j) for i >= j, else zero. The mask comes before the exponential, which could overflow."""
    tokens = tl.arange(0, CHUNK)
    return tl.exp(tl.where(tokens[:, None] >= tokens[None, :], total[:, None] - total[None, :], -float("inf")))


@triton.jit
def softplus(z):
    """The quotient undoes the rounding of 1 + small, which would cost the slow heads their digits."""
    small = tl.exp(-tl.abs(z))
    rounded = (1 + small) - 1
    return tl.maximum(z, 0.0) + small * tl.where(rounded > 0, tl.log(1 + small) / tl.maximum(rounded, 1e-30), 1.0)
