"""Which rank owns which token.

The samples of a micro-batch form one stream, padded once at its end and cut into 2 x CP equal blocks. Rank r holds
blocks r and 2 x CP - 1 - r, which evens out causal attention over one sample; a balanced layout pairs the blocks by
their cost instead. A single rank holds the stream as one block. The ops treat the padding as one more sample, so it
never touches a real token. A prefix that samples share is in the stream once: see segments.py.
"""

import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from slimecp.ops.local_blocks import Block, LocalBlocks, Piece
from slimecp.ops.segments import cut_segments

# Newer releases of torch rename both.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class SequenceLayout(LocalBlocks):
    """A pack of samples spread over a context-parallel group. Build one per micro-batch and share it among layers.

    Every rank of `group` passes the same `seq_lens`. The local token count is padded to a multiple of `multiple`.
    With `balanced`, a rank holds whichever two blocks even out this pack's attention. `shared` gives, per sample, how
    many of its first tokens are those of the sample before it. Such tokens are held, and computed, once.
    """

    span_limit: int | None = None  # a back end that splits long pieces splits those past it, and does not choose
    grid_positions: Tensor | None = None  # [local tokens, 3]: time, row and column, for rotary embeddings among images

    def __init__(
        self,
        seq_lens: Iterable[int],
        group: dist.ProcessGroup | None = None,
        *,
        multiple: int = 1,
        balanced: bool = False,
        shared: Iterable[int] = (),
        like: "SequenceLayout | None" = None,
    ) -> None:
        """`like` is a layout of an equally long stream, whose ranks keep their blocks."""
        self.seq_lens = tuple(map(operator.index, seq_lens))
        self.shared = tuple(map(operator.index, shared)) or (0,) * len(self.seq_lens)
        _check(self.seq_lens, self.shared, multiple)
        self.group = group
        self.cp_size, self.cp_rank = self._size_and_rank()
        self.total_tokens = sum(self.seq_lens)
        self.stream_tokens = self.total_tokens - sum(self.shared)
        self.shares_prefixes = any(self.shared)

        per_rank = min(self.cp_size, 2)
        unit = math.lcm(multiple, per_rank)
        local_tokens = unit * max(1, -(-self.stream_tokens // (unit * self.cp_size)))
        self.block_tokens = size = local_tokens // per_rank
        padding = local_tokens * self.cp_size - self.stream_tokens
        self.segments, self._runs = cut_segments((*self.seq_lens, padding), (*self.shared, 0))

        order = list(range(per_rank * self.cp_size))
        if balanced:  # the cheapest block goes with the dearest
            order.sort(key=self._attention_work)
        pairs = sorted(sorted({order[rank], order[~rank]}) for rank in range(self.cp_size))
        self._owned: list[list[int]] = like._owned if like else pairs
        self._rows = {block: row for row, block in enumerate(chain(*self._owned))}
        super().__init__((self._cut(index, slot * size) for slot, index in enumerate(self._owned[self.cp_rank])), size)

    def shard(self, x: Tensor) -> Tensor:
        """[total tokens, ...] -> this rank's tokens, zero-padded. A shared token is taken from its first sample."""
        if len(x) != self.total_tokens:
            raise ValueError(f"the layout holds {self.total_tokens} tokens in all, but the tensor has {len(x)}")
        if self.shares_prefixes:
            x = torch.cat([whole[common:] for whole, common in zip(x.split(self.seq_lens), self.shared, strict=True)])
        return self.own_blocks(x)

    def gather(self, local: Tensor) -> Tensor:
        """The inverse of `shard`, on every rank. Its gradient assumes that all ranks use the result alike."""
        self.check_tokens(local=local)
        stream = _Gather.apply(local, self)
        if not self.shares_prefixes:
            return stream
        return stream[self.table("places", local.device, lambda: self._places(np.arange(self.total_tokens)))]

    def token_index(self, device: torch.device | str) -> Tensor:
        """int64 [local tokens]: each token's index in what `shard` takes, at least `total_tokens` for padding."""
        return self.table("token_index", device, self._host_token_index)

    def local_rows(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """The row that holds each of these indices in what `shard` takes, or -1 if another rank has it."""
        ranks, rows = np.divmod(self.gathered_rows(self._places(tokens)), self.local_tokens)
        return np.where(ranks == self.cp_rank, rows, -1)

    def with_first_tokens_apart(self) -> "SequenceLayout":
        """The same rows, with each sample's first token as a sample of its own. The second then has position 0."""
        samples = []
        for length, common in zip(self.seq_lens, self.shared, strict=True):
            samples += [(length - 1, common - 1)] if common else [(min(length, 1), 0), (max(length - 1, 0), 0)]
        lengths, shared = [length for length, _ in samples], [common for _, common in samples]
        return SequenceLayout(lengths, self.group, multiple=self.local_tokens, shared=shared, like=self)

    def attention_imbalance(self) -> float:
        """The busiest rank's query-key pairs over the mean. 1 is perfect balance."""
        work = [sum(map(self._attention_work, blocks)) for blocks in self._owned]
        return max(work) * self.cp_size / sum(work)

    # The rest serves the ops.

    def check_tokens(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            if len(tensor) != self.local_tokens:
                raise ValueError(
                    f"{name} has {len(tensor)} tokens, but this rank holds {self.local_tokens}; see layout.shard"
                )

    def own_blocks(self, stream: Tensor) -> Tensor:
        size = self.block_tokens
        parts = []
        for block in self.blocks:
            real = stream[block.index * size : (block.index + 1) * size]
            parts += [real, stream.new_zeros(size - len(real), *stream.shape[1:])]
        return torch.cat(parts)

    def stretches(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """A part of the stream, block by block: the rank that holds it, its first row there, and its length."""
        size = self.block_tokens
        edges = [start, *range(start // size * size + size, stop, size), stop] if stop > start else []
        return [
            (*divmod(self._rows[first // size] * size + first % size, self.local_tokens), last - first)
            for first, last in pairwise(edges)
        ]

    def gathered_row(self, block: int) -> int:
        """Where a block sits when every rank's blocks are concatenated in rank order."""
        return self._rows[block]

    def gathered_rows(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """The same for single tokens of the stream."""
        blocks, within = np.divmod(places, self.block_tokens)
        return np.array([self._rows[block] for block in range(len(self._rows))])[blocks] * self.block_tokens + within

    def stream_blocks(self, gathered: Tensor) -> list[Tensor]:
        """Views of the blocks of an all-gathered tensor, in stream order."""
        rows = gathered.chunk(self.cp_size * len(self.blocks))
        return [rows[self.gathered_row(block)] for block in range(len(rows))]

    def start_all_gather(self, local: Tensor) -> Callable[[], Tensor]:
        """Start concatenating every rank's tensor. Call the result to wait for it."""
        return self._start(_all_gather, local, self.cp_size * len(local))

    def all_gather(self, local: Tensor) -> Tensor:
        return self.start_all_gather(local)()

    def start_reduce_scatter(self, gathered: Tensor) -> Callable[[], Tensor]:
        """The adjoint of `start_all_gather`."""
        return self._start(_reduce_scatter, gathered, len(gathered) // self.cp_size)

    def _start(self, collective: Callable[..., Any], given: Tensor, rows: int) -> Callable[[], Tensor]:
        if self.cp_size == 1:
            return lambda: given
        result = given.new_empty(rows, *given.shape[1:])
        work = collective(result, given.contiguous(), group=self.group, async_op=True)

        def finish() -> Tensor:
            work.wait()
            return result

        return finish

    def _size_and_rank(self) -> tuple[int, int]:
        return (1, 0) if self.group is None else (dist.get_world_size(self.group), dist.get_rank(self.group))

    def _attention_work(self, block: int) -> int:
        return sum(piece.length * (2 * piece.position + piece.length + 1) for piece in self._cut(block, 0).pieces)

    def _cut(self, index: int, local_start: int) -> Block:
        first = start = index * self.block_tokens
        number = bisect_right(self.segments, first, key=lambda segment: segment.start) - 1
        pieces = []
        while start < first + self.block_tokens:
            segment = self.segments[number]
            stop = min(segment.stop, first + self.block_tokens)
            sides = start - segment.start, segment.stop - stop
            pieces.append(Piece(local_start + start - first, stop - start, *sides, segment.position, number))
            start, number = stop, number + 1
        return Block(index, local_start, tuple(pieces))

    def _places(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where in the stream these indices in what `shard` takes are."""
        sources, places = np.array(self._runs, dtype=np.int64).T
        return tokens + (places - sources)[sources.searchsorted(tokens, side="right") - 1]

    def _host_token_index(self) -> NDArray[np.int64]:
        return self.count_from([self.segments[piece.segment].source + piece.before for piece in self.pieces])


def _check(lengths: tuple[int, ...], shared: tuple[int, ...], multiple: int) -> None:
    if any(length < 0 for length in lengths):
        raise ValueError(f"sample lengths cannot be negative, got {min(lengths)}")
    if multiple < 1:
        raise ValueError(f"multiple must be at least 1, got {multiple}")
    if len(shared) != len(lengths):
        raise ValueError(f"shared needs one entry for each of the {len(lengths)} samples, got {len(shared)}")
    for sample, (common, neighbours) in enumerate(zip(shared, pairwise((0, *lengths)), strict=True)):
        if not 0 <= common <= min(neighbours):
            raise ValueError(
                f"sample {sample} can share 0 to {min(neighbours)} tokens with the one before it, not {common}"
            )


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: SequenceLayout) -> Tensor:
        ctx.layout = layout
        return torch.cat(layout.stream_blocks(layout.all_gather(local)))[: layout.stream_tokens]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layout.own_blocks(grad), None
