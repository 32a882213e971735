"""Holds many token sequences that begin alike, each token once. An agent's every call repeats its whole history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

type Tokens = NDArray[np.int32]


def as_tokens(ids: Sequence[int] | Tokens) -> Tokens:
    return np.asarray(ids, np.int32)


@dataclass(eq=False, slots=True)
class Stretch:
    """What one sequence added: its tokens from `start` on. Those before are its parent's."""

    parent: "Stretch | None" = field(repr=False)
    start: int
    tokens: Tokens


@dataclass(frozen=True, slots=True)
class Prefix:
    """A sequence that a tree holds, which ends within `stretch`."""

    stretch: Stretch
    length: int

    def backwards(self) -> Iterator[tuple[Stretch, int]]:
        """Each stretch on the way to the root, and the position at which this sequence leaves it."""
        stretch: Stretch | None = self.stretch
        stop = self.length
        while stretch:
            yield stretch, stop
            stop, stretch = stretch.start, stretch.parent

    def tokens(self) -> Tokens:
        return np.concatenate([stretch.tokens[: stop - stretch.start] for stretch, stop in self.backwards()][::-1])


class TokenTree:
    def __init__(self) -> None:
        self._empty = Prefix(Stretch(None, 0, as_tokens([])), 0)
        self._branches: dict[tuple[Stretch, int, int], Stretch] = {}  # by parent, start and first token

    def find(self, tokens: Tokens, known: Prefix | None = None) -> Prefix:
        """The longest start of `tokens` that is held. They begin with `known`, which is not compared again."""
        known = known or self._empty
        stretch, length = known.stretch, known.length
        while True:
            length += _common_length(stretch.tokens[length - stretch.start :], tokens[length:])
            branch = self._branches.get((stretch, length, int(tokens[length]))) if length < len(tokens) else None
            if branch is None:
                return Prefix(stretch, length)
            stretch = branch

    def add(self, tokens: Tokens, known: Prefix | None = None) -> Prefix:
        held = self.find(tokens, known)
        if held.length == len(tokens):
            return held
        stretch = Stretch(held.stretch, held.length, tokens[held.length :].copy())  # a view would keep them all alive
        self._branches[held.stretch, held.length, int(tokens[held.length])] = stretch
        return Prefix(stretch, len(tokens))


def _common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
