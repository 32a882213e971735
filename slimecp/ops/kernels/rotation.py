# mypy: disable-error-code="no-untyped-def"
"""RetNet's rotation of adjacent pairs. A row is one head of one token."""

import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import dense_rows, launch, tile_size

_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["count", "token_stride", "head_stride"])
def rotation_kernel(
    x, cos, sin, scale, out, count, token_stride, head_stride, direction, x_stride: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, heads, real = (rows // HEADS)[:, None], (rows % HEADS)[:, None], (rows < count)[:, None]
    columns, pairs = tl.arange(0, COLUMNS)[None, :], tl.arange(0, COLUMNS // 2)[None, :]
    values = tl.load(x + tokens * x_stride + heads * DIM + columns, real & (columns < DIM), 0.0).to(tl.float32)
    values *= tl.load(scale + tokens * token_stride + heads * head_stride, real, 0.0)
    even, odd = tl.split(tl.reshape(values, (ROWS, COLUMNS // 2, 2)))
    c = tl.load(cos + tokens * (DIM // 2) + pairs, real & (pairs < DIM // 2), 0.0)
    s = tl.load(sin + tokens * (DIM // 2) + pairs, real & (pairs < DIM // 2), 0.0) * direction
    turned = tl.reshape(tl.join(even * c - odd * s, odd * c + even * s), (ROWS, COLUMNS))
    tl.store(out + rows[:, None] * DIM + columns, turned, real & (columns < DIM))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor, direction: int) -> Tensor:
    x, out = dense_rows(x), x.new_empty(x.shape)
    tokens, heads, dim = x.shape
    rows = max(1, _TILE_ELEMENTS // tile_size(dim))
    launch(
        rotation_kernel, (triton.cdiv(tokens * heads, rows),),
        x, cos.contiguous(), sin.contiguous(), scale, out, tokens * heads, *scale.stride(), float(direction),
        x.stride(0), HEADS=heads, DIM=dim, ROWS=rows, COLUMNS=tile_size(dim),
    )  # fmt: skip
    return out
