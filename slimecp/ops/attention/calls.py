"""Divides a rank's attention into kernel calls: those over its own keys, and those that need other ranks'."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from slimecp.ops.attention.window import Window, block_windows
from slimecp.ops.layout import SequenceLayout


class Rows:
    """Stretches of a tensor's rows, end to end."""

    def __init__(self, stretches: Iterable[slice]) -> None:
        self.slices: list[slice] = []
        for rows in stretches:
            joined = self.slices.pop() if self.slices and self.slices[-1].stop == rows.start else rows
            self.slices.append(slice(joined.start, rows.stop))
        self.sizes = [rows.stop - rows.start for rows in self.slices]

    def part(self, start: int, stop: int) -> "Rows":
        """Counted within these rows."""
        stretches = []
        for rows, size in zip(self.slices, self.sizes, strict=True):
            if start < size and stop > 0:
                stretches.append(slice(rows.start + max(start, 0), rows.start + min(stop, size)))
            start, stop = start - size, stop - size
        return Rows(stretches)

    def take(self, x: Tensor) -> Tensor:
        """A view, if there is only one stretch."""
        return x[self.slices[0]] if len(self.slices) == 1 else torch.cat([x[rows] for rows in self.slices])

    def put_back(self, x: Tensor, taken: Tensor) -> None:
        """Completes a change in place of what `take` returned."""
        if len(self.slices) > 1:
            torch.split_with_sizes_copy(taken, self.sizes, out=[x[rows] for rows in self.slices])

    def add(self, x: Tensor, values: Tensor) -> None:
        parts = (values,) if len(self.sizes) == 1 else values.split_with_sizes(self.sizes)
        for rows, part in zip(self.slices, parts, strict=True):
            x[rows].add_(part)


@dataclass(frozen=True)
class Call:
    queries: Rows
    keys: Rows
    window: Window


@dataclass(frozen=True)
class Calls:
    """Every query is in one causal call. Keys of unmasked calls all lie before their queries."""

    causal: list[Call]  # one per block, over this rank's keys
    own: list[Call]  # unmasked, over this rank's keys of shared prefixes
    remote: list[Call]  # unmasked, over the other ranks' keys, as all-gathered


def plan_calls(
    layout: SequenceLayout, device: torch.device, scale: float | None, most_keys: int | None = None
) -> Calls:
    """`most_keys` bounds the keys of each unmasked call."""
    return layout.cached(("attention calls", device, scale, most_keys), lambda: _plan(layout, device, scale, most_keys))


def _plan(layout: SequenceLayout, device: torch.device, scale: float | None, most_keys: int | None) -> Calls:
    def held(start: int, stop: int, here: bool = True) -> Rows:
        stretches = layout.stretches(start, stop)
        # Other ranks' keys are never masked, so any order will do, and in theirs the fewest copies join them.
        return Rows(
            slice(first := row + (0 if here else rank * layout.local_tokens), first + length)
            for rank, row, length in (stretches if here else sorted(stretches))
            if (rank == layout.cp_rank) == here
        )

    def unmasked(problems: Iterable[tuple[Rows, Rows]]) -> list[Call]:
        """As few calls as may be, for problems that have no query and no key in common."""
        real = [(queries, keys) for queries, keys in problems if queries.slices and keys.slices]
        return [one_call(some) for some in (_in_turns(real, most_keys) if most_keys else [real]) if some]

    def one_call(problems: Sequence[tuple[Rows, Rows]]) -> Call:
        queries, keys = zip(*problems, strict=True)
        window = Window.build(0, 0, _counts(queries), _counts(keys), device, causal=False)
        all_queries, all_keys = (Rows(rows for part in side for rows in part.slices) for side in (queries, keys))
        return Call(all_queries, all_keys, replace(window, scale=scale))

    windows = block_windows(layout, device, own_keys=True)
    causal = [Call(Rows([each.queries]), Rows([each.keys]), replace(each, scale=scale)) for each in windows]
    own, remote = [], []
    for block in layout.blocks:
        piece, first = block.pieces[0], block.index * layout.block_tokens
        remote += unmasked([(held(first, first + piece.length), held(first - piece.before, first, here=False))])
    by_depth = defaultdict(list)
    for segment in layout.segments:
        if segment.children:
            by_depth[segment.depth].append(segment)
    for prefixes in by_depth.values():
        own += unmasked((held(each.stop, each.tree_stop), held(each.start, each.stop)) for each in prefixes)
        remote += unmasked((held(each.stop, each.tree_stop), held(each.start, each.stop, False)) for each in prefixes)
    return Calls(causal, own, remote)


def _in_turns(problems: Sequence[tuple[Rows, Rows]], most_keys: int) -> Iterator[list[tuple[Rows, Rows]]]:
    """A problem whose keys overflow a turn goes on in the next."""
    turn, room = [], most_keys
    for queries, keys in problems:
        done, count = 0, sum(keys.sizes)
        while done < count:
            taken = min(room, count - done)
            turn.append((queries, keys.part(done, done + taken)))
            done, room = done + taken, room - taken
            if not room:
                yield turn
                turn, room = [], most_keys
    yield turn


def _counts(parts: Sequence[Rows]) -> tuple[int, ...]:
    return tuple(sum(part.sizes) for part in parts)
