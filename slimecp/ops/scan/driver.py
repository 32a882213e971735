"""The context-parallel scheme of any recurrence whose spans map their state affinely: the delta rule, and retention."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.backend import accumulator_dtype
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.replay import remembered
from slimecp.ops.scan.spans import SpanPlan


class SpanScan[Inputs: tuple[Tensor, ...]](ABC):
    """One forward or one backward pass; its methods are called in the order they appear.

    It sees tensors and spans, never a process group. Its inputs begin with q, k and v.

    Summaries are fp32 [slots, Hv, Dk, Dv + transition columns], holding B and then M. A back end may use that memory
    transposed. Backward replaces B with the gradient that the span's own outputs send to its incoming state, and keeps
    M. Parts that no link refers to stay unwritten.
    """

    inputs_type: Callable[..., Inputs]

    def __init__(self, inputs: Inputs, plan: SpanPlan, saved: tuple[Tensor, ...] = ()) -> None:
        self.inputs, self.plan = inputs, plan
        self.saved = saved  # what forward leaves for backward
        _, self.key_heads, self.key_dim = inputs[1].shape
        _, self.value_heads, self.value_dim = inputs[2].shape

    @abstractmethod
    def summarise_fwd(self, summaries: Tensor) -> None: ...

    def prepare_outputs(self) -> None:  # noqa: B027
        """Work that needs no incoming state, and can proceed while the summaries travel."""

    @abstractmethod
    def outputs(self, summaries: Tensor, gathered: Tensor) -> Tensor: ...

    def keep(self, summaries: Tensor) -> Tensor:
        """What backward needs of the summaries: the transitions."""
        return summaries[..., self.value_dim :].clone()

    def restore(self, kept: Tensor) -> Tensor:
        return F.pad(kept, (self.value_dim, 0))

    @abstractmethod
    def summarise_bwd(self, d_out: Tensor, summaries: Tensor) -> None: ...

    def recompute(self) -> None:  # noqa: B027
        """Work that can proceed while the summaries travel."""

    @abstractmethod
    def gradients(self, d_out: Tensor, summaries: Tensor, gathered: Tensor) -> Sequence[Tensor | None]: ...

    @property
    def transition_columns(self) -> int:
        return self.key_dim

    def parts(self, summaries: Tensor) -> Sequence[Tensor]:
        """Views of B and M."""
        return summaries.split([self.value_dim, self.transition_columns], dim=-1)

    def advance(self, summary: Tensor, state: Tensor, *, reverse: bool) -> Tensor:
        """The state after a span, or the gradient before it."""
        offset, transition = self.parts(summary)
        return torch.baddbmm(offset, transition.mT if reverse else transition, state)

    def new_states(self, count: int, columns: int) -> Tensor:
        v = self.inputs[2]
        return v.new_empty(count, self.value_heads, self.key_dim, columns, dtype=accumulator_dtype(v))

    def edge_states(self, gathered: Tensor, *, reverse: bool, summaries: Tensor | None = None) -> Tensor:
        """By slot, the state that a span starts from, or the gradient. In torch, for plans without splits."""
        states = self.new_states(self.plan.slots, self.value_dim)
        fold = cache(lambda links: self._fold(links, gathered if summaries is None else summaries, gathered, reverse))
        for span in self.plan.spans:
            if links := span.links(reverse):
                states[span.slot] = fold(links)
        return states

    def pool_siblings(self, summaries: Tensor) -> None:
        offsets = self.parts(summaries)[0]
        for pool in self.plan.pools:
            offsets[pool.slot] = offsets[pool.members].sum(0)

    def join_branches(self, summaries: Tensor, gathered: Tensor) -> None:
        for fork in self.plan.forks:
            folds = (self._fold(links, summaries, gathered, reverse=True) for links in fork.branches)
            self.parts(summaries)[0][fork.slot] = reduce(torch.add, folds)

    def _fold(self, links: Sequence[int], summaries: Tensor, gathered: Tensor, reverse: bool) -> Tensor:
        first, *others = (summaries[link] if link >= 0 else gathered[~link] for link in links)
        state = self.parts(first)[0]
        for summary in others:
            state = self.advance(summary, state, reverse=reverse)
        return state


class ScanFunction(torch.autograd.Function):
    """Drives a scan, and exchanges its summaries."""

    @staticmethod
    def forward(ctx: Any, scan_type: type[SpanScan], plan: SpanPlan, layout: SequenceLayout, *inputs: Tensor) -> Tensor:
        def run() -> tuple[Tensor, ...]:
            scan = scan_type(scan_type.inputs_type(*inputs), plan)
            summaries = scan.new_states(plan.slots, scan.value_dim + scan.transition_columns)
            scan.summarise_fwd(summaries)
            gathered = layout.start_all_gather(summaries[: plan.shared_slots])
            scan.prepare_outputs()
            out = scan.outputs(summaries, gathered())
            # Other ranks' transitions travel again in backward: saving them would grow with the group.
            return out, scan.keep(summaries), *scan.saved

        out, *saved = remembered("scan", run)
        ctx.save_for_backward(*inputs, *saved)
        ctx.scan_type, ctx.plan, ctx.layout, ctx.input_count = scan_type, plan, layout, len(inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        inputs, (kept, *saved) = tensors[: ctx.input_count], tensors[ctx.input_count :]
        scan = ctx.scan_type(ctx.scan_type.inputs_type(*inputs), ctx.plan, tuple(saved))
        summaries = scan.restore(kept)
        scan.summarise_bwd(d_out, summaries)
        scan.pool_siblings(summaries)
        arrival = ctx.layout.start_all_gather(summaries[: ctx.plan.shared_slots])
        scan.recompute()
        gathered = arrival()
        scan.join_branches(summaries, gathered)
        return None, None, None, *scan.gradients(d_out, summaries, gathered)
