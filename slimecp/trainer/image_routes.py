"""Which rank encodes each distinct image of a pass, and which of its features go to which ranks.

The ranks are those of the first stage, numbered replica by replica. Every one of them works out the same plan.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from slimecp.planner.tower import CHUNK_TOKENS, EXCHANGED_ROWS

type Ranges = list[tuple[int, int]]  # ascending, and with gaps between them
type Rows = NDArray[np.int64]

_NO_ROWS: Rows = np.empty(0, np.int64)


@dataclass
class Demand:
    """For one image."""

    tokens: int
    ranges: dict[int, Ranges] = field(default_factory=dict)  # of its tokens, by the rank that needs them

    def add(self, rank: int, start: int, stop: int) -> None:
        apart = []
        for low, high in self.ranges.get(rank, ()):
            if high < start or stop < low:
                apart.append((low, high))
            else:
                start, stop = min(start, low), max(stop, high)
        self.ranges[rank] = sorted([*apart, (start, stop)])

    def covers(self, other: "Demand") -> bool:
        return all(
            any(low <= start and stop <= high for low, high in self.ranges.get(rank, ()))
            for rank, ranges in other.ranges.items()
            for start, stop in ranges
        )

    def count(self, rank: int) -> int:
        return sum(stop - start for start, stop in self.ranges.get(rank, ()))

    def rows(self, rank: int) -> Rows:
        return _joined(np.arange(*each) for each in self.ranges.get(rank, ()))


@dataclass(frozen=True)
class Exchange:
    """One all-to-all, with an array for each rank."""

    encoded: list[Rows]  # those of this rank's chunk that the other needs
    held: list[Rows]  # where this rank holds what the other encoded


@dataclass(frozen=True)
class Round:
    chunk: list[bytes]  # the images that this rank encodes together, which may be none
    exchanges: list[Exchange]


class Routes:
    """A rank holds each feature that it needs once, however many of its samples have the image."""

    def __init__(
        self, replicas: Sequence[dict[bytes, Demand]], replica_size: int, rank: int, cost: Callable[[int], int]
    ) -> None:
        """`replicas` has each one's images by their digests. `cost` is that of an image of so many tokens."""
        self._rank, self._ranks, self._replica_size = rank, len(replicas) * replica_size, replica_size
        self._demands: dict[bytes, Demand] = {}
        for demands in replicas:
            for digest, demand in demands.items():
                self._demands.setdefault(digest, Demand(demand.tokens)).ranges.update(demand.ranges)
        self._starts: dict[bytes, int] = {}
        self.held_rows = 0
        for digest, demand in self._demands.items():
            self._starts[digest] = self.held_rows
            self.held_rows += demand.count(rank)
        self._chunks = [list(self._chunked(share)) for share in self._dealt(cost)]

    def covers(self, other: "Routes") -> bool:
        """Whether every rank holds all that it needs for the other's pass."""
        own = self._demands
        return all(digest in own and own[digest].covers(demand) for digest, demand in other._demands.items())

    def place(self, digest: bytes, first: int, count: int) -> slice:
        """Among this rank's held rows."""
        before = sum(min(max(first, low), high) - low for low, high in self._demands[digest].ranges[self._rank])
        return slice(self._starts[digest] + before, self._starts[digest] + before + count)

    def rounds(self) -> Iterator[Round]:
        for chunks in zip_longest(*self._chunks, fillvalue=list[bytes]()):
            own = [self._demands[digest] for digest in chunks[self._rank]]
            offsets = np.cumsum([0, *(demand.tokens for demand in own)])
            encoded = [
                _joined(at + each.rows(rank) for at, each in zip(offsets, own, strict=False) if rank in each.ranges)
                for rank in range(self._ranks)
            ]
            held = [_joined(map(self._held, chunk)) for chunk in chunks]
            parts = self._exchanges_needed(chunks)
            cut = (zip(*(np.array_split(rows, parts) for rows in side), strict=True) for side in (encoded, held))
            yield Round(chunks[self._rank], [Exchange(list(a), list(b)) for a, b in zip(*cut, strict=True)])

    def _held(self, digest: bytes) -> Rows:
        return self._starts[digest] + np.arange(self._demands[digest].count(self._rank))

    def _exchanges_needed(self, chunks: Sequence[list[bytes]]) -> int:
        """So that no rank sends or receives many more than `EXCHANGED_ROWS` at once."""
        rows: Counter[tuple[str, int]] = Counter()
        for sender, chunk in enumerate(chunks):
            for demand in map(self._demands.__getitem__, chunk):
                for receiver in demand.ranges:
                    rows.update(dict.fromkeys((("from", sender), ("to", receiver)), demand.count(receiver)))
        return -(-max(rows.values()) // EXCHANGED_ROWS)

    def _dealt(self, cost: Callable[[int], int]) -> list[list[bytes]]:
        """The largest first, each to the least busy rank of the replicas that have its pixels."""
        size, shares = self._replica_size, defaultdict(list)
        loads = [[(0, rank) for rank in range(first, first + size)] for first in range(0, self._ranks, size)]
        for digest, demand in sorted(self._demands.items(), key=lambda item: -item[1].tokens):
            heap = min((loads[replica] for replica in {rank // size for rank in demand.ranges}), key=lambda h: h[0])
            load, rank = heap[0]
            heapq.heapreplace(heap, (load + cost(demand.tokens), rank))
            shares[rank].append(digest)
        return [shares[rank] for rank in range(self._ranks)]

    def _chunked(self, share: list[bytes]) -> Iterator[list[bytes]]:
        chunk: list[bytes] = []
        tokens = 0
        for digest in share:
            if chunk and tokens + self._demands[digest].tokens > CHUNK_TOKENS:
                yield chunk
                chunk, tokens = [], 0
            chunk.append(digest)
            tokens += self._demands[digest].tokens
        if chunk:
            yield chunk


def _joined(parts: Iterable[Rows]) -> Rows:
    return np.concatenate([_NO_ROWS, *parts])
