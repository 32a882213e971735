"""Finds the sequences that begin with the same tokens, whatever produced them.

Sorted by their tokens, such sequences are neighbours, and what any two share is the least that neighbours between them
share. That order with those lengths is a tree of prefixes, which may nest: a document, a question, a branch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cmp_to_key
from itertools import pairwise, zip_longest

import numpy as np

from slimecp.batch import ROUTED_EXPERTS, TrainSequence

# Every prefix costs each layer a state and an attention call, so one that adds few tokens is passed over.
_ALWAYS_ENOUGH = 256
_LEAST_SHARE = 1 / 32  # of the tokens that its sequences have left
_LEAST_NESTED = 8
_DEEPEST = 32


@dataclass(eq=False)
class Prefix:
    length: int
    branches: list["Prefix | int"] = field(default_factory=list)  # longer prefixes and single sequences, in order


class Prefixes:
    """Sequences are named by their position. With `eager`, an outermost prefix counts however short it is."""

    def __init__(self, sequences: Sequence[TrainSequence], eager: bool) -> None:
        by_tokens = cmp_to_key(_compare)
        order = sorted(range(len(sequences)), key=lambda item: by_tokens(sequences[item]))
        common = np.array([0, *(common_length(sequences[a], sequences[b]) for a, b in pairwise(order))])
        totals = np.cumsum([0, *(len(sequences[item].tokens) for item in order)])
        self.root = Prefix(0)
        self._ranks = {item: rank for rank, item in enumerate(order)}
        self._shared = np.zeros_like(common)  # as `common`, for the prefixes that count

        pending = [(0, len(order), self.root, 0)] if order else []
        while pending:
            start, stop, parent, depth = pending.pop()
            if stop - start == 1:
                parent.branches.append(order[start])
                continue
            length = int(common[start + 1 : stop].min())
            added, left = length - parent.length, (totals[stop] - totals[start]) / (stop - start) - parent.length
            enough = (eager and not depth) or added >= min(_ALWAYS_ENOUGH, _LEAST_SHARE * left)
            if enough and added >= (_LEAST_NESTED if depth else 1) and depth < _DEEPEST:
                parent.branches.append(prefix := Prefix(length))
                parent, depth = prefix, depth + 1
            cuts = start + 1 + np.flatnonzero(common[start + 1 : stop] == length)
            self._shared[cuts] = parent.length
            parts = reversed([*pairwise([start, *cuts.tolist(), stop])])
            pending += [(first, end, parent, depth) for first, end in parts]

    def arranged(self, items: Sequence[int]) -> tuple[list[int], list[int]]:
        """These sequences in the tree's order, and the tokens that each shares with the one before it."""
        order = sorted(items, key=self._ranks.__getitem__)
        ranks = pairwise(self._ranks[item] for item in order)
        return order, [0, *(int(self._shared[a + 1 : b + 1].min()) for a, b in ranks)][: len(order)]


def common_length(first: TrainSequence, second: TrainSequence) -> int:
    """Tokens count as common only as long as their images, and the experts to be replayed for them, agree too."""
    length = min(len(first.tokens), len(second.tokens))
    for pair in zip_longest(first.image_spans, second.image_spans):
        if pair[0] != pair[1]:
            length = min(length, *(span.start for span in pair if span))
            break
    experts = first.column(ROUTED_EXPERTS), second.column(ROUTED_EXPERTS)
    for start, stop in _growing_stretches(length):
        differs = first.tokens[start:stop] != second.tokens[start:stop]
        if experts[0] is not None and experts[1] is not None:
            differs |= (np.sort(experts[0][start:stop]) != np.sort(experts[1][start:stop])).any((1, 2))
        elif experts[0] is not experts[1]:
            return 0
        if differs[at := differs.argmax()]:
            return start + int(at)
    return length


def _growing_stretches(length: int) -> Iterator[tuple[int, int]]:
    """So that a comparison costs about as much as the tokens that agree."""
    start, size = 0, 256
    while start < length:
        yield start, min(start + size, length)
        start, size = start + size, 4 * size


def _compare(first: TrainSequence, second: TrainSequence) -> int:
    at = common_length(first, second)

    def key(sequence: TrainSequence) -> tuple[list[int], bytes, bytes]:
        experts = sequence.column(ROUTED_EXPERTS)
        chosen = b"" if experts is None else np.sort(experts[at : at + 1]).tobytes()
        image = next((span.image.digest for span in sequence.image_spans if span.start == at), b"")
        return sequence.tokens[at : at + 1].tolist(), chosen, image

    return (key(first) > key(second)) - (key(first) < key(second))
