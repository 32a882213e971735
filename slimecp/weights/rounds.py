"""Who sends which rows of which parameter in each round of gathering the weights. Arithmetic only.

A *team* is a run of ranks in one pipeline stage that hold all of that stage's weights between them. In a round, each
member of the sending stage's team fills one slot. It broadcasts the slot to its peers in the other stages, and then
every team puts the slots side by side. So a byte reaches a team once, however many members it has.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from slimecp.blocks.table import Block, Entry

_ALIGNMENT = 16
_PIECES_PER_SLOT = 8  # at least; so a slot is at most this share short of full
_SMALLEST_SLOT = 1 << 16


class Cut(NamedTuple):
    """What a rank holds of one table entry."""

    index: int  # type: ignore[assignment]
    cuts: int
    item_bytes: int


type Holdings = Mapping[int, Cut]  # of one rank, by the entry's position in the table


@dataclass(frozen=True)
class Teams:
    world: int
    stages: int
    size: int

    @classmethod
    def of(cls, everyone: Sequence[Holdings], node_width: int = 1) -> "Teams":
        """With `node_width`, a team takes in all of its stage's ranks on a node."""
        stages = len(list(groupby(set(held) for held in everyone)))
        # Megatron numbers tensor- and expert-parallel ranks consecutively, so any such run has every cut.
        least = math.lcm(*{cut.cuts for held in everyone for cut in held.values()})
        return cls(len(everyone), stages, math.gcd(len(everyone) // stages, math.lcm(least, node_width)))

    @property
    def stage_size(self) -> int:
        return self.world // self.stages

    def members(self) -> list[list[int]]:
        return [list(range(first, first + self.size)) for first in range(0, self.world, self.size)]

    def peers(self) -> list[list[int]]:
        """Ranks that have the same place in their stages: the pipeline-parallel groups."""
        return [list(range(first, self.world, self.stage_size)) for first in range(self.stage_size)]


@dataclass(frozen=True)
class Piece:
    """Rows of one cut of a parameter, and where they lie in a round."""

    entry: int
    rows: slice
    width: int
    blocks: tuple[Block, ...]  # with `local_row` counted from the piece's first row
    member: int
    start: int
    end: int


@dataclass(frozen=True)
class Round:
    stage: int
    slot_bytes: int
    pieces: tuple[Piece, ...]


def plan_rounds(table: Sequence[Entry], everyone: Sequence[Holdings], teams: Teams, limit: int) -> list[Round]:
    """In the table's order, with about `limit` bytes in a round at most."""
    slot = max(limit // teams.size, _SMALLEST_SLOT)
    firsts = range(0, teams.world, teams.stage_size)
    stage_of = [next(n for n, first in enumerate(firsts) if index in everyone[first]) for index in range(len(table))]
    rounds = []
    for stage, indexes in groupby(range(len(table)), stage_of.__getitem__):
        team = everyone[firsts[stage] : firsts[stage] + teams.size]
        pieces: list[Piece] = []
        filled = [0] * teams.size
        for index in indexes:
            for cut, piece in _pieces(table[index], index, team[0][index], slot // _PIECES_PER_SLOT):
                holders = [member for member, held in enumerate(team) if held[index].index == cut]
                if pieces and min(filled[member] for member in holders) + piece.end > slot:
                    rounds.append(Round(stage, max(filled), tuple(pieces)))
                    pieces, filled = [], [0] * teams.size
                member = min(holders, key=filled.__getitem__)
                pieces.append(replace(piece, member=member, start=filled[member], end=filled[member] + piece.end))
                filled[member] += piece.end + -piece.end % _ALIGNMENT
        rounds.append(Round(stage, max(filled), tuple(pieces)))
    return rounds


def _pieces(entry: Entry, index: int, held: Cut, limit: int) -> Iterator[tuple[int, Piece]]:
    """With their cuts, which take turns so that all members fill their slots at the same pace."""
    height, width = entry.local_shape(held.cuts)
    row_bytes = width * held.item_bytes
    step = max(1, limit // row_bytes)
    blocks = [list(entry.blocks(cut, held.cuts)) for cut in range(held.cuts)]
    for first in range(0, height, step):
        rows = slice(first, min(first + step, height))
        for cut in range(held.cuts):
            if inside := tuple(_clipped(blocks[cut], rows)):
                yield cut, Piece(index, rows, width, inside, 0, 0, (rows.stop - first) * row_bytes)


def _clipped(blocks: list[Block], rows: slice) -> Iterator[Block]:
    for block in blocks[bisect_right(blocks, rows.start, key=lambda block: block.local_row + block.height) :]:
        start, stop = max(block.local_row, rows.start), min(block.local_row + block.height, rows.stop)
        if start >= stop:
            return
        yield replace(block, row=block.row + start - block.local_row, height=stop - start, local_row=start - rows.start)
