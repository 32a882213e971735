"""How the delta rule's tokens are divided into independent scans, and how the scans' states connect.

A span is a run of one sample's tokens that is scanned in order. It maps its incoming state affinely,
`S_out = M S_in + B`, and the pair (M, B) is its summary. Folding the summaries of a sample's earlier spans gives a
span its incoming state; in backward, folding the later ones gives it the gradient of its outgoing state.

Summaries live in the slots of one tensor. Under context parallelism its first slots are all-gathered. A link names a
summary: `n >= 0` is local slot n, and `~n` is row n of the gathered tensor. wiring.py links the pieces.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from slimecp.ops.layout import SequenceLayout
from slimecp.ops.scan.wiring import Fork, Pool, wire


@dataclass(frozen=True)
class Span:
    start: int
    length: int
    slot: int  # where its summary goes; -1 if it is a whole sample
    earlier: tuple[int, ...]  # links, from the sample's start up to this span
    later: tuple[int, ...]  # links, from the sample's end back to this span

    def links(self, reverse: bool) -> tuple[int, ...]:
        return self.later if reverse else self.earlier


@dataclass(frozen=True)
class Merge:
    """A piece's summary that is composed of several spans' summaries."""

    slot: int
    links: tuple[int, ...]  # in the order of the pass
    transition: bool  # whether M is needed: the piece has both earlier and later ones


@dataclass(frozen=True)
class SpanPlan:
    spans: tuple[Span, ...]
    slots: int
    shared_slots: int  # the leading slots that other ranks receive
    merges_fwd: tuple[Merge, ...]
    merges_bwd: tuple[Merge, ...]
    tables: dict[Hashable, Any] = field(default_factory=dict)  # a back end's device copies, made once
    pools: tuple[Pool, ...] = ()
    forks: tuple[Fork, ...] = ()


def plan_spans(layout: SequenceLayout, limit: int | None = None, align: int = 1) -> SpanPlan:
    """One span per piece, or several of at most `limit` tokens each, cut at multiples of `align`."""
    return layout.cached(("spans", limit, align), lambda: _plan(layout, limit, align))


def _plan(layout: SequenceLayout, limit: int | None, align: int) -> SpanPlan:
    wiring = wire(layout)
    slots = wiring.slots
    spans, merges_fwd, merges_bwd = [], [], []
    for piece, (slot, earlier, later) in zip(layout.pieces, wiring.pieces, strict=True):
        if limit is None or piece.length <= limit:
            spans.append(Span(piece.start, piece.length, slot, earlier, later))
            continue
        parts = -(-piece.length // limit)
        step = align * -(-piece.length // (parts * align))
        starts = range(piece.start, piece.stop, step)
        own = tuple(range(slots, slots + len(starts)))
        slots += len(own)
        for n, start in enumerate(starts):
            spans.append(Span(start, min(step, piece.stop - start), own[n], earlier + own[:n], later + own[:n:-1]))
        if later:
            merges_fwd.append(Merge(slot, own, transition=bool(earlier)))
        if earlier:
            merges_bwd.append(Merge(slot, own[::-1], transition=False))
    merges = tuple(merges_fwd), tuple(merges_bwd)
    return SpanPlan(tuple(spans), slots, wiring.shared_slots, *merges, pools=wiring.pools, forks=wiring.forks)
