"""Matrix products that add to a wider sum."""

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
