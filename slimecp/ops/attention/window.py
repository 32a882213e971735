"""One block's attention as a variable-length problem, and the kernels' common interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from slimecp.ops.layout import Block, SequenceLayout, upload

Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Window:
    """A block's queries and the keys they can see. In each sample the last query lines up with the last key."""

    queries: slice  # of the local tokens
    keys: slice  # of the stream
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    query_edges: Tensor  # int32 running sums of the lengths, from 0
    key_edges: Tensor

    @staticmethod
    def build(
        first_query: int, first_key: int, queries: tuple[int, ...], keys: tuple[int, ...], device: torch.device
    ) -> "Window":
        query_edges, key_edges = (upload(np.cumsum([0, *x], dtype=np.int32), device) for x in (queries, keys))
        query_rows, key_rows = slice(first_query, first_query + sum(queries)), slice(first_key, first_key + sum(keys))
        return Window(query_rows, key_rows, queries, keys, query_edges, key_edges)

    @property
    def varlen(self) -> tuple[Tensor, Tensor, int, int]:
        """The four arguments that every flash kernel takes."""
        return self.query_edges, self.key_edges, max(self.query_lengths), max(self.key_lengths)

    def samples(self) -> Iterator[tuple[slice, slice]]:
        """Each sample's queries and keys within the window."""
        query = key = 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            yield slice(query, query + queries), slice(key, key + keys)
            query, key = query + queries, key + keys


class Kernel(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp in whatever form `backward` wants it."""

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients: ...


def block_windows(layout: SequenceLayout, device: torch.device) -> list[Window]:
    def window(block: Block) -> Window:
        queries = tuple(piece.length for piece in block.pieces)
        keys = tuple(piece.before + piece.length for piece in block.pieces)
        first_key = block.index * layout.block_tokens - block.pieces[0].before
        return Window.build(block.start, first_key, queries, keys, device)

    return layout.cached(("windows", device), lambda: [window(block) for block in layout.blocks])
