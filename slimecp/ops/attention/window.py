"""Some queries' attention as a variable-length problem, and the kernels' common interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from slimecp.ops.layout import SequenceLayout
from slimecp.ops.local_blocks import Block, upload

Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Window:
    """Queries and the keys they can see. If it is causal, each sample's last query lines up with its last key."""

    queries: slice  # of the local tokens
    keys: slice
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    query_edges: Tensor  # int32 running sums of the lengths, from 0
    key_edges: Tensor
    causal: bool = True
    scale: float | None = None  # of the scores; None for one over the root of a head's size

    @staticmethod
    def build(
        first_query: int,
        first_key: int,
        queries: tuple[int, ...],
        keys: tuple[int, ...],
        device: torch.device,
        causal: bool = True,
    ) -> "Window":
        query_edges, key_edges = (upload(np.cumsum([0, *x], dtype=np.int32), device) for x in (queries, keys))
        query_rows, key_rows = slice(first_query, first_query + sum(queries)), slice(first_key, first_key + sum(keys))
        return Window(query_rows, key_rows, queries, keys, query_edges, key_edges, causal)

    @property
    def varlen(self) -> tuple[Tensor, Tensor, int, int]:
        """The four arguments that every flash kernel takes."""
        return self.query_edges, self.key_edges, max(self.query_lengths), max(self.key_lengths)

    def scale_for(self, q: Tensor) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def pairs(self) -> int:
        """How many pairs of a query and a key the mask lets through."""
        lengths = zip(self.query_lengths, self.key_lengths, strict=True)
        return sum(queries * keys - self.causal * queries * (queries - 1) // 2 for queries, keys in lengths)

    def samples(self) -> Iterator[tuple[slice, slice]]:
        """Each sample's queries and keys within the window."""
        query = key = 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            yield slice(query, query + queries), slice(key, key + keys)
            query, key = query + queries, key + keys


class Kernel(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of the scores as [H, queries]."""

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        """`out` and `log_sum` may cover more keys than these. The result is then these keys' share."""


def merge_into(out: Tensor, log_sum: Tensor, part: Tensor, part_sum: Tensor) -> None:
    """Extends attention [T, H, D] and its log-sum-exp [T, H] by that over further keys, rounding once."""
    share = torch.sigmoid(part_sum - log_sum).unsqueeze(-1)
    if out.dtype == share.dtype:
        out.lerp_(part, share)
    else:
        torch.addcmul(out * (1 - share), part, share, out=out)
    torch.logaddexp(log_sum, part_sum, out=log_sum)


def block_windows(layout: SequenceLayout, device: torch.device, own_keys: bool = False) -> list[Window]:
    """Each block's causal attention within its segments, over the stream's keys or only over this rank's."""

    def window(block: Block) -> Window:
        queries = tuple(piece.length for piece in block.pieces)
        first_key, before = block.index * layout.block_tokens, block.pieces[0].before
        if own_keys:
            earlier = layout.stretches(first_key - before, first_key)
            first_key, before = block.start, sum(length for rank, _, length in earlier if rank == layout.cp_rank)
        return Window.build(block.start, first_key - before, queries, (before + queries[0], *queries[1:]), device)

    return layout.cached(("windows", device, own_keys), lambda: [window(block) for block in layout.blocks])
