# mypy: disable-error-code="no-untyped-def"
"""Adds up the partial sums that a backward kernel's programs left, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import cdiv, launch

_ROWS, _COLUMNS = 128, 32


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["total"])  # it lies anywhere in a buffer
def add_rows_kernel(parts, total, count, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, count, ROWS):
        rows = (start + tl.arange(0, ROWS).to(tl.int64))[:, None]
        sums += tl.load(parts + rows * DIM + columns[None, :], (rows < count) & (columns < DIM)[None, :], 0.0)
    tl.store(total + columns, tl.load(total + columns, columns < DIM, 0.0) + tl.sum(sums, 0), columns < DIM)


def add_rows(total: Tensor, rows: Tensor) -> None:
    """Both are contiguous and float32: [D] and [N, D]."""
    count, dim = rows.shape
    launch(add_rows_kernel, (cdiv(dim, _COLUMNS),), rows, total, count, DIM=dim, ROWS=_ROWS, COLUMNS=_COLUMNS)
