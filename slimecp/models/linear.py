"""Tensor-parallel projections. Each exchange runs behind a product, and weight gradients go straight to their buffer.

Under sequence parallelism, the product on this rank's own tokens needs nothing from the others: it runs while their
tokens arrive, or while their sums leave.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from slimecp.ops.products import add_product
from slimecp.ops.replay import is_unread, remembered, unread_result


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    """Outputs are split over the ranks. `result` names them for recomputation."""

    def __init__(self, inputs: int, outputs: int, result: str, **options: Any) -> None:
        super().__init__(inputs, outputs, **options)
        self.result = result

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return _ColumnProduct.apply(x, self.weight, self.bias, self), None


class RowLinear(tensor_parallel.RowParallelLinear):
    """Inputs are split over the ranks, and outputs summed."""

    def __init__(self, inputs: int, outputs: int, result: str, **options: Any) -> None:
        super().__init__(inputs, outputs, bias=False, input_is_parallel=True, skip_bias_add=True, **options)
        self.result = result

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return _RowProduct.apply(x, self.weight, self), None


class WholeLinear(nn.Module):
    """Every rank holds all of the weight, and multiplies the tokens that it has."""

    def __init__(self, weight: nn.Parameter, result: str) -> None:
        super().__init__()
        self.weight, self.result = weight, result

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return _WholeProduct.apply(x, self.weight, self.result), None


class _WholeProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor, result: str) -> Tensor:
        x = given.flatten(0, -2)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _shaped(remembered(result, lambda: x @ weight.T), given)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_given: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), d_out = ctx.saved_tensors, d_given.flatten(0, -2)
        return _shaped(d_out @ weight, d_given), None if x is None else _weight_gradient(weight, d_out, x), None


class _ColumnProduct(torch.autograd.Function):
    """Both products flatten their inputs themselves, where a view costs no node in the graph."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor, bias: Tensor | None, module: ColumnLinear) -> Tensor:
        x = given.flatten(0, -2)

        def project() -> Tensor:
            out = _gathered_product(x, weight.T, module.tp_group)[0] if module.sequence_parallel else x @ weight.T
            return out if bias is None else out.add_(bias)

        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.module = module
        return _shaped(remembered(module.result, project), given)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_given: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), module, d_out = ctx.saved_tensors, ctx.module, d_given.flatten(0, -2)
        group, arriving, leaving = module.tp_group, None, None
        if x is not None and module.sequence_parallel:
            x, arriving = _start_gather(x, group)
        d_x = d_part = d_out @ weight
        if module.sequence_parallel:
            d_x, leaving = _start_scatter(d_part, group)
        elif group.size() > 1:
            leaving = dist.all_reduce(d_x, group=group, async_op=True)
        if arriving:
            arriving.wait()
        d_weight = None if x is None else _weight_gradient(weight, d_out, x)
        if leaving:
            leaving.wait()
        return _shaped(d_x, d_given), d_weight, d_out.sum(0) if ctx.needs_input_grad[2] else None, None


class _RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor, module: RowLinear) -> Tensor:
        x, group = given.flatten(0, -2), module.tp_group

        def project() -> Tensor:
            if module.sequence_parallel:
                return _scattered_product(x, weight.T, group)
            out = x @ weight.T
            if group.size() > 1:
                dist.all_reduce(out, group=group)
            return out

        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.module = module
        if is_unread(module.result):
            tokens = given.shape[0] // group.size() if module.sequence_parallel else given.shape[0]
            return unread_result(x, tokens, *given.shape[1:-1], weight.shape[0])
        return _shaped(remembered(module.result, project), given)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_given: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), module, d_out = ctx.saved_tensors, ctx.module, d_given.flatten(0, -2)
        if module.sequence_parallel:
            d_x, d_out = _gathered_product(d_out, weight, module.tp_group)
        else:
            d_x = d_out @ weight
        return _shaped(d_x, d_given), None if x is None else _weight_gradient(weight, d_out, x), None


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(-1, *like.shape[1:-1], rows.shape[1])


def _weight_gradient(weight: Tensor, d_out: Tensor, x: Tensor) -> Tensor | None:
    """None once it has been added to Megatron's float32 buffer."""
    if (total := getattr(weight, "main_grad", None)) is None:
        return d_out.T @ x
    add_product(total, d_out.T, x)
    return None


def _gathered_product(own_rows: Tensor, matrix: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """All ranks' rows times the matrix, and those rows."""
    rows, arriving = _start_gather(own_rows, group)
    out = rows.new_empty(rows.shape[0], matrix.shape[1])
    own, others = _slices(rows.shape[0], group)
    torch.mm(own_rows, matrix, out=out[own])
    arriving.wait()
    for part in others:
        torch.mm(rows[part], matrix, out=out[part])
    return out, rows


def _scattered_product(rows: Tensor, matrix: Tensor, group: dist.ProcessGroup) -> Tensor:
    """This rank's rows of the sum of all ranks' products. Its own term joins last, so it sends zeros in its place."""
    terms = rows.new_empty(rows.shape[0], matrix.shape[1])
    own, others = _slices(rows.shape[0], group)
    terms[own].zero_()
    for part in others:
        torch.mm(rows[part], matrix, out=terms[part])
    total, arriving = _start_scatter(terms, group)
    own_term = rows[own] @ matrix
    arriving.wait()
    return total.add_(own_term)


def _slices(count: int, group: dist.ProcessGroup) -> tuple[slice, list[slice]]:
    """This rank's rows, and those before and after them."""
    share = count // group.size()
    start, stop = group.rank() * share, (group.rank() + 1) * share
    return slice(start, stop), [slice(first, last) for first, last in ((0, start), (stop, count)) if first < last]


def _start_gather(own_rows: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Any]:
    rows = own_rows.new_empty(group.size() * own_rows.shape[0], own_rows.shape[1])
    return rows, dist.all_gather_single(rows, own_rows.contiguous(), group=group, async_op=True)


def _start_scatter(terms: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Any]:
    total = terms.new_empty(terms.shape[0] // group.size(), terms.shape[1])
    return total, dist.reduce_scatter_single(total, terms, group=group, async_op=True)
