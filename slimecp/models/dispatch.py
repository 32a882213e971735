"""Takes copies of tokens to their experts, on whichever rank, and sums the results back.

The two trips are each other's gradient. Both only gather rows, and sums are in float32, so no atomic add makes a
result depend on the order in which a GPU happens to work.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.replay import is_unread, unread_result


@dataclass(frozen=True)
class _Crossing:
    """Between ranks. Rows arrive by sender, and the grouped product wants them by expert."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]
    by_expert: Tensor
    by_sender: Tensor


@dataclass(frozen=True)
class Route:
    order: Tensor  # [T * k], the copies sorted by expert
    places: Tensor  # [T, k], where each copy lies in that order
    counts: Tensor  # of the rows that each of this rank's experts gets
    crossing: _Crossing | None

    @classmethod
    def of(cls, choice: Tensor, experts: int, group: dist.ProcessGroup) -> "Route":
        """`choice` is [T, k]. Only under expert parallelism does the host wait for the device, once."""
        chosen, order = choice.flatten().sort(stable=True)
        counts = torch.searchsorted(chosen, torch.arange(experts + 1, device=choice.device)).diff()
        places, ranks = _inverse(order).view_as(choice), group.size()
        if ranks == 1:
            return cls(order.int(), places, counts, None)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        sent, received = rows_by_rank(counts.view(ranks, -1), arriving.view(ranks, -1))
        local_experts = torch.arange(experts, device=choice.device) % (experts // ranks)
        by_expert = local_experts.repeat_interleave(arriving, output_size=sum(received)).argsort(stable=True)
        crossing = _Crossing(group, sent, received, by_expert.int(), _inverse(by_expert))
        return cls(order.int(), places, arriving.view(ranks, -1).sum(0), crossing)

    def dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From [T, H] and [T, k] to this rank's experts' rows, [N, H] and [N]."""
        singly = replace(self, places=self.places.view(-1, 1))
        return _Trip.apply(tokens, self, True), _Trip.apply(weights.reshape(-1, 1), singly, True).flatten()

    def combine(self, rows: Tensor) -> Tensor:
        return _Trip.apply(rows, self, False)


def rows_by_rank(leaving: Tensor, arriving: Tensor) -> list[list[int]]:
    return torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()


class _Trip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route, outward: bool) -> Tensor:
        ctx.route, ctx.outward = route, outward
        if outward:
            return _outward(rows, route)
        if is_unread("experts_out"):
            return unread_result(rows, len(route.places), rows.shape[1])
        return _inward(rows, route)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
        return (_inward if ctx.outward else _outward)(d_rows, ctx.route), None, None


def _outward(tokens: Tensor, route: Route) -> Tensor:
    rows = tokens.index_select(0, route.order // route.places.shape[1])
    if crossing := route.crossing:
        rows = _exchange(rows, crossing.sent, crossing.received, crossing.group)
        rows = rows.index_select(0, crossing.by_expert)
    return rows


def _inward(rows: Tensor, route: Route) -> Tensor:
    if crossing := route.crossing:
        rows = rows.index_select(0, crossing.by_sender)
        rows = _exchange(rows, crossing.received, crossing.sent, crossing.group)
    return F.embedding_bag(route.places, rows.detach().contiguous(), mode="sum")


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    arrived = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(arrived, rows, received, sent, group=group)
    return arrived


def _inverse(order: Tensor) -> Tensor:
    positions = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return torch.empty_like(positions).scatter_(0, order, positions)
