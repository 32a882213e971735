"""Results that add to a wider sum."""

import torch
from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`. On a GPU, 16-bit factors add to a float32 total with no rounded product in between."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cpu:  # which has no product of mixed dtypes
        total.add_(left @ right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def summed_gradient(weight: Tensor, rows: Tensor, fused: bool) -> Tensor | None:
    """A weight's gradient from rows that add up to it. None once it has been added to Megatron's float32 buffer."""
    buffer = getattr(weight, "main_grad", None)
    total = rows.new_zeros(weight.shape) if buffer is None else buffer
    if fused:
        from slimecp.ops.kernels.row_sums import add_rows

        add_rows(total, rows)
    else:
        total.add_(rows.sum(0))
    return total.to(weight.dtype) if buffer is None else None
