"""Which summaries each piece folds, and which of them travel. spans.py explains slots and links.

A piece that continues a shared prefix folds that prefix's pieces, like any earlier ones. Backward is no longer a
chain: where samples part, the gradient of the state is the sum over the branches.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from slimecp.ops.layout import SequenceLayout
from slimecp.ops.segments import Segment

Links = tuple[int, ...]


class Wired(NamedTuple):
    slot: int  # where the piece's summary goes; -1 if it is a whole sample
    earlier: Links  # from the sample's start up to this piece
    later: Links  # from the sample's end, or the next fork, back to this piece


@dataclass(frozen=True)
class Pool:
    """Whole suffixes of one prefix in one block. Their gradients are summed before they travel."""

    slot: int
    members: slice  # of the slots


@dataclass(frozen=True)
class Fork:
    """The gradient of the state at a prefix's end: the sum of the folds of its branches."""

    slot: int
    branches: tuple[Links, ...]


@dataclass(frozen=True)
class Wiring:
    pieces: list[Wired]
    slots: int
    shared_slots: int
    pools: tuple[Pool, ...] = ()
    forks: tuple[Fork, ...] = ()  # each after those that it reads


def wire(layout: SequenceLayout) -> Wiring:
    return _Forest(layout).wire() if layout.shares_prefixes else _wire_samples(layout)


def _wire_samples(layout: SequenceLayout) -> Wiring:
    """A block needs one slot: forward it is for the sample that leaves it, and backward for the one that enters."""
    size, pieces = layout.block_tokens, []
    for slot, block in enumerate(layout.blocks):
        for piece in block.pieces:
            earlier = tuple(~layout.gathered_row(block.index - n) for n in range(-(-piece.before // size), 0, -1))
            later = tuple(~layout.gathered_row(block.index + n) for n in range(-(-piece.after // size), 0, -1))
            pieces.append(Wired(slot if earlier or later else -1, earlier, later))
    shared = len(layout.blocks) if layout.cp_size > 1 else 0
    return Wiring(pieces, shared, shared)


class _Forest:
    """Every rank numbers the travelling summaries of all ranks alike. A piece's key is its segment and block."""

    def __init__(self, layout: SequenceLayout) -> None:
        self._layout = layout
        self._pooled: dict[Hashable, list[Segment]] = defaultdict(list)
        travelling: list[dict[Hashable, None]] = [{} for _ in range(layout.cp_size)]
        for segment in layout.segments:
            root = segment.root
            for block in self._blocks(segment):
                key = self._pool(segment) or (segment, block)
                if self._pool(segment):
                    self._pooled[key].append(segment)
                if root.start // layout.block_tokens != (root.tree_stop - 1) // layout.block_tokens:
                    travelling[layout.gathered_row(block) // len(layout.blocks)][key] = None
        self._shared = max(1, *map(len, travelling)) if layout.cp_size > 1 else 0
        self._links = {
            key: n if rank == layout.cp_rank else ~(rank * self._shared + n)
            for rank, keys in enumerate(travelling)
            for n, key in enumerate(keys)
        }
        self._free = count(self._shared)
        self._forks: list[Fork] = []

    def wire(self) -> Wiring:
        layout, pools, pieces = self._layout, [], []
        own = {block.index for block in layout.blocks}
        for key, members in self._pooled.items():
            if (block := self._blocks(members[0])[0]) in own:
                slots = [self._link((member, block)) for member in members]
                pools.append(Pool(self._link(key), slice(slots[0], slots[-1] + 1)))
        for piece in layout.pieces:
            segment = layout.segments[piece.segment]
            block = (segment.start + piece.before) // layout.block_tokens
            earlier, later = self._up_to(segment, block), self._back_to(segment, block)
            pieces.append(Wired(self._link((segment, block)) if earlier or later else -1, earlier, later))
        return Wiring(pieces, next(self._free), self._shared, tuple(pools), tuple(self._forks))

    def _blocks(self, segment: Segment) -> range:
        size = self._layout.block_tokens
        return range(segment.start // size, (segment.stop - 1) // size + 1)

    def _pool(self, segment: Segment) -> Hashable:
        """The key of the pool that the segment belongs to, or None."""
        blocks = self._blocks(segment)
        return (
            ("pool", segment.parent, blocks[0])
            if segment.parent and not segment.children and len(blocks) == 1
            else None
        )

    def _link(self, key: Hashable) -> int:
        """What does not travel is this rank's, and gets a slot when it is first asked for."""
        if key not in self._links:
            self._links[key] = next(self._free)
        return self._links[key]

    def _up_to(self, segment: Segment, block: int) -> Links:
        inherited = self._up_to(segment.parent, self._blocks(segment.parent).stop) if segment.parent else ()
        return inherited + tuple(self._link((segment, n)) for n in self._blocks(segment) if n < block)

    def _back_to(self, segment: Segment, block: int) -> Links:
        own = tuple(self._link((segment, n)) for n in reversed(self._blocks(segment)) if n > block)
        return (self._fork(segment) if segment.children else ()) + own

    def _fork(self, segment: Segment) -> Links:
        pools = dict.fromkeys(filter(None, map(self._pool, segment.children)))
        branches: list[Links] = [(self._link(key),) for key in pools]
        branches += [self._back_to(child, -1) for child in segment.children if not self._pool(child)]
        if len(branches) == 1:
            return branches[0]
        if (key := ("fork", segment)) not in self._links:
            self._forks.append(Fork(self._link(key), tuple(branches)))
        return (self._links[key],)
