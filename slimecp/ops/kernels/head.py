# mypy: disable-error-code="no-untyped-def"
"""The output head's passes over one tile of logits, one kernel each way. losses/head.py states the formulas.

A tile is the product h Wᵀ, and `scale` turns it into the logits z, in bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import launch, tile_size


@triton.jit(do_not_specialize=["count", "first_column"], do_not_specialize_on_alignment=["targets", "summaries"])
def head_fwd_kernel(
    products, targets, summaries, count, width, first_column, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = rows < count
    # Sums of 2^(z - peak), and of that times z - peak. The first peak is finite, so that no difference is NaN.
    peak, total, weighted = (
        tl.full((ROWS,), -1e30, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside = (columns < width)[None, :]
        z = tl.load(products + (rows * width)[:, None] + columns[None, :], real[:, None] & inside, 0.0)
        z = tl.where(inside, z.to(tl.float32) * scale, -1e30)
        higher = tl.maximum(peak, tl.max(z, 1))
        z -= higher[:, None]
        p, shrink = tl.exp2(z), tl.exp2(peak - higher)
        weighted = (weighted + total * (peak - higher)) * shrink + tl.sum(p * z, 1)
        peak, total = higher, total * shrink + tl.sum(p, 1)
    target = tl.load(targets + rows, real, -1) - first_column
    at_target = tl.load(products + rows * width + target, real & (target >= 0) & (target < width), 0.0)
    tl.store(summaries + rows, peak + tl.log2(total), real)
    tl.store(summaries + count + rows, peak + weighted / total, real)
    tl.store(summaries + 2 * count + rows, at_target.to(tl.float32) * scale, real)


@triton.jit(do_not_specialize=["count", "first_column"], do_not_specialize_on_alignment=["targets", "terms"])
def head_bwd_kernel(
    products, targets, terms, count, width, first_column, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, terms = rows < count, terms + 4 * rows
    tile, mask = products + rows * width + columns, real & (columns < width)
    log_p = tl.where(mask, tl.load(tile, mask, 0.0).to(tl.float32) * scale - tl.load(terms, real, 0.0), 0.0)
    gradient = tl.exp2(log_p) * (tl.load(terms + 1, real, 0.0) + tl.load(terms + 2, real, 0.0) * log_p)
    target = tl.load(targets + rows, real, -1) - first_column
    tl.store(tile, gradient + tl.where(columns == target, tl.load(terms + 3, real, 0.0), 0.0), mask)


def _shape(product: Tensor) -> dict[str, int]:
    """Fixed on a GPU. The interpreter pays by the program, so it gets few, large ones."""
    if product.is_cpu:
        return {"ROWS": min(tile_size(len(product)), 512), "COLUMNS": min(tile_size(product.shape[1]), 1024)}
    return {"ROWS": 1, "COLUMNS": 4096}


def summarise_tile(product: Tensor, targets: Tensor, first_column: int, scale: float, summaries: Tensor) -> None:
    """Writes [3, rows]: logsumexp(z), Σ p z and z[y] within the tile. z[y] is 0 if y is not in it."""
    shape = _shape(product)
    grid = (triton.cdiv(len(product), shape["ROWS"]),)
    launch(head_fwd_kernel, grid, product, targets, summaries, *product.shape, first_column, scale, **shape)


def differentiate_tile(product: Tensor, targets: Tensor, first_column: int, scale: float, terms: Tensor) -> None:
    """Replaces the product with its gradient. `terms` is [rows, 4]: logsumexp(z), offset, slope and at_target."""
    shape = _shape(product)
    grid = (triton.cdiv(len(product), shape["ROWS"]), triton.cdiv(product.shape[1], shape["COLUMNS"]))
    launch(head_bwd_kernel, grid, product, targets, terms, *product.shape, first_column, scale, **shape)
