"""The tokens whose convolution reaches outside their own piece, and where those earlier inputs come from.

A piece that does not begin its sample has a seam: its first W - 1 tokens. They read the W - 1 tokens before the piece,
its halo, which ends an earlier block or a shared prefix. Every rank offers those ends to the others.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slimecp.ops.layout import SequenceLayout
from slimecp.ops.local_blocks import Block, LocalBlocks, Piece, upload


@dataclass(frozen=True)
class Seams:
    layout: LocalBlocks  # one block of W - 1 tokens per seam; that of a shorter piece is filled up
    rows: Tensor  # the seams' tokens, among this rank's
    real: Tensor | None  # the same tokens in `layout`; None if nothing was filled up
    offered: Tensor  # the rows that this rank contributes to the all-gather; as many on every rank
    halos: Tensor  # [seams x (W - 1)] rows of its result. What lies before a sample's start is masked later

    def load(self, x: Tensor) -> Tensor:
        x = x.index_select(0, self.rows)
        if self.real is None:
            return x
        return x.new_zeros(self.layout.local_tokens, x.shape[1]).index_copy_(0, self.real, x)

    def unload(self, x: Tensor) -> Tensor:
        return x if self.real is None else x.index_select(0, self.real)


def plan_seams(layout: SequenceLayout, reach: int, device: torch.device) -> Seams | None:
    """None if no rank can have one."""
    if not reach or (layout.cp_size == 1 and not any(segment.children for segment in layout.segments)):
        return None
    return layout.cached(("seams", reach, device), lambda: _plan(layout, reach, device))


def _plan(layout: SequenceLayout, reach: int, device: torch.device) -> Seams:
    offered, row_of = _offers(layout, reach)
    blocks: list[Block] = []
    rows: list[int] = []
    real: list[int] = []
    halos: list[int] = []
    for piece in layout.pieces:
        if not piece.position:
            continue
        start, length, segment = reach * len(blocks), min(reach, piece.length), layout.segments[piece.segment]
        pieces = Piece(start, length, piece.position, 0), Piece(start + length, reach - length, 0, 0)
        blocks.append(Block(len(blocks), start, pieces[: 1 + (length < reach)]))
        rows += range(piece.start, piece.start + length)
        real += range(start, start + length)
        history = segment.history(segment.start + piece.before, reach)
        halos += [0] * (reach - len(history)) + [row_of[place] for place in history]

    def table(values: list[int]) -> Tensor:
        return upload(np.array(values, dtype=np.int64), device)

    filled = len(real) < reach * len(blocks)
    return Seams(LocalBlocks(blocks, reach), table(rows), table(real) if filled else None, table(offered), table(halos))


def _offers(layout: SequenceLayout, reach: int) -> tuple[list[int], dict[int, int]]:
    """This rank's rows to offer, and for every offered place of the stream its row once all are gathered."""
    size = layout.block_tokens
    block_ends = range(size, layout.local_tokens * layout.cp_size + 1, size) if layout.cp_size > 1 else ()
    ends = [*block_ends, *(segment.stop for segment in layout.segments if segment.children)]
    places = sorted({place for end in ends for place in range(max(end - reach, 0), end)})
    by_rank: list[dict[int, int]] = [{} for _ in range(layout.cp_size)]
    for place, row in zip(places, layout.gathered_rows(np.array(places)).tolist(), strict=True):
        by_rank[row // layout.local_tokens][place] = row % layout.local_tokens
    count = max(map(len, by_rank))
    own = [*by_rank[layout.cp_rank].values()]
    row_of = {place: rank * count + n for rank, offers in enumerate(by_rank) for n, place in enumerate(offers)}
    return own + [0] * (count - len(own)), row_of
