"""The stream of a pack whose samples may share their first tokens.

Each sample adds to the stream what it does not share with the one before it. The stream is then cut wherever samples
part, which leaves a forest of segments in depth-first order. With nothing shared, a segment is a sample.

    samples  a b c d | a b e | a b e f        stream  a b | c d | e | f       parents  none, 0, 0, 2
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass(eq=False)
class Segment:
    """Consecutive tokens of the stream that belong to the same samples."""

    start: int
    stop: int
    position: int  # of its first token, within those samples
    source: int  # of that token, in the samples laid end to end; the first sample that has it counts
    parent: "Segment | None" = field(repr=False)  # what it continues
    children: list["Segment"] = field(default_factory=list, repr=False)

    @property
    def root(self) -> "Segment":
        return self if self.parent is None else self.parent.root

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1

    @property
    def tree_stop(self) -> int:
        """Its descendants fill the stream from `stop` to here."""
        return self.children[-1].tree_stop if self.children else self.stop

    def history(self, token: int, count: int) -> list[int]:
        """The up to `count` tokens before `token` in its samples, in order, as places in the stream."""
        own = list(range(max(self.start, token - count), token))
        if len(own) == count or self.parent is None:
            return own
        return self.parent.history(self.parent.stop, count - len(own)) + own


def cut_segments(lengths: Sequence[int], shared: Sequence[int]) -> tuple[list[Segment], list[tuple[int, int]]]:
    """The segments, and how the samples laid end to end map to the stream, as (source, place) at each run's start."""
    added: list[tuple[int, int, int, int | None]] = []  # place, position, source, and the place that it goes on from
    runs: list[tuple[int, int]] = []
    path: list[tuple[int, int]] = []  # the latest sample's runs: position, place
    source = place = 0
    for length, common in zip(lengths, shared, strict=True):
        del path[bisect_left(path, (common,)) :]
        if length > common:
            added.append((place, common, source + common, path[-1][1] + common - path[-1][0] if path else None))
            path.append((common, place))
        runs += [(source + position, start) for position, start in path]
        source, place = source + length, place + length - common

    starts = [run[0] for run in added]
    by_stop: dict[int | None, Segment] = {}
    for start, stop in pairwise(sorted({*starts, *(run[3] for run in added if run[3]), place})):
        first, position, source, fork = added[bisect_right(starts, start) - 1]
        parent = by_stop.get(fork if start == first else start)
        by_stop[stop] = Segment(start, stop, position + start - first, source + start - first, parent)
        if parent:
            parent.children.append(by_stop[stop])
    return list(by_stop.values()), runs
