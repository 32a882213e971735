"""Which rank owns which token.

The samples of a micro-batch form one stream, padded once at its end and cut into 2 x CP equal blocks. Rank r holds
blocks r and 2 x CP - 1 - r, which evens out causal attention over one sample; a balanced layout pairs the blocks by
their cost instead. A single rank holds the stream as one block. The ops treat the padding as one more sample, so it
never touches a real token.
"""

import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch._guards import detect_fake_mode

T = TypeVar("T")

# Newer releases of torch rename both.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Piece:
    """The part of one sample that lies in one block."""

    start: int  # among this rank's tokens
    length: int
    before: int  # tokens of the sample in earlier blocks
    after: int  # tokens of the sample in later blocks

    @property
    def stop(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Block:
    """One of this rank's contiguous stretches of the stream."""

    index: int  # in stream order
    start: int  # among this rank's tokens
    pieces: tuple[Piece, ...]


class SequenceLayout:
    """A pack of samples spread over a context-parallel group. Build one per micro-batch and share it among layers.

    Every rank of `group` passes the same `seq_lens`. The local token count is padded to a multiple of `multiple`.
    With `balanced`, a rank holds whichever two blocks even out this pack's attention.
    """

    def __init__(
        self,
        seq_lens: Iterable[int],
        group: dist.ProcessGroup | None = None,
        *,
        multiple: int = 1,
        balanced: bool = False,
    ) -> None:
        self.seq_lens = tuple(operator.index(length) for length in seq_lens)
        if any(length < 0 for length in self.seq_lens):
            raise ValueError(f"sample lengths cannot be negative, got {min(self.seq_lens)}")
        if multiple < 1:
            raise ValueError(f"multiple must be at least 1, got {multiple}")
        self.group = group
        self.cp_size = 1 if group is None else dist.get_world_size(group)
        self.cp_rank = 0 if group is None else dist.get_rank(group)
        self.total_tokens = sum(self.seq_lens)

        per_rank = min(self.cp_size, 2)
        unit = math.lcm(multiple, per_rank)
        self.local_tokens = unit * max(1, -(-self.total_tokens // (unit * self.cp_size)))
        self.block_tokens = self.local_tokens // per_rank
        self._edges = sorted({0, *accumulate(self.seq_lens), self.local_tokens * self.cp_size})
        order = list(range(per_rank * self.cp_size))
        if balanced:  # the cheapest block goes with the dearest
            order.sort(key=self._attention_work)
        self._owned = sorted(sorted({order[rank], order[~rank]}) for rank in range(self.cp_size))
        self._rows = {block: row for row, block in enumerate(chain(*self._owned))}
        owned = self._owned[self.cp_rank]
        self.blocks = tuple(self._cut(index, slot * self.block_tokens) for slot, index in enumerate(owned))
        self.pieces = tuple(piece for block in self.blocks for piece in block.pieces)
        self._cache: dict[Hashable, Any] = {}

    def shard(self, x: Tensor) -> Tensor:
        """[total tokens, ...] -> this rank's tokens, zero-padded."""
        if len(x) != self.total_tokens:
            raise ValueError(f"the layout holds {self.total_tokens} tokens in all, but the tensor has {len(x)}")
        size = self.block_tokens
        parts = []
        for block in self.blocks:
            real = x[block.index * size : (block.index + 1) * size]
            parts += [real, x.new_zeros(size - len(real), *x.shape[1:])]
        return torch.cat(parts)

    def gather(self, local: Tensor) -> Tensor:
        """The inverse of `shard`, on every rank. Its gradient assumes that all ranks use the result alike."""
        self.check_tokens(local=local)
        return _Gather.apply(local, self)

    def positions(self, device: torch.device | str) -> Tensor:
        """int64 [local tokens]: each token's position within its sample."""
        return self.table("positions", device, self.host_positions)

    def token_index(self, device: torch.device | str) -> Tensor:
        """int64 [local tokens]: each token's index in the stream, at least `total_tokens` for padding."""
        return self.table("token_index", device, self._host_token_index)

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

    def host_positions(self) -> NDArray[np.int64]:
        offsets = np.array([piece.before - piece.start for piece in self.pieces], dtype=np.int64)
        return np.arange(self.local_tokens) + np.repeat(offsets, [piece.length for piece in self.pieces])

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Metadata is built by the first layer that asks for it."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def table(self, key: Hashable, device: torch.device | str, build: Callable[[], NDArray[Any]]) -> Tensor:
        """A cached host array on `device`."""
        return self.cached((key, torch.device(device)), lambda: upload(build(), device))

    def gathered_row(self, block: int) -> int:
        """Where a block sits when every rank's blocks are concatenated in rank order."""
        return self._rows[block]

    def stream_blocks(self, gathered: Tensor) -> list[Tensor]:
        """Views of the blocks of an all-gathered tensor, in stream order."""
        rows = gathered.chunk(self.cp_size * len(self.blocks))
        return [rows[self.gathered_row(block)] for block in range(len(rows))]

    def start_all_gather(self, local: Tensor) -> Callable[[], Tensor]:
        """Start concatenating every rank's tensor. Call the result to wait for it."""
        if self.cp_size == 1:
            return lambda: local
        gathered = local.new_empty(self.cp_size * len(local), *local.shape[1:])
        work: Any = _all_gather(gathered, local.contiguous(), group=self.group, async_op=True)

        def finish() -> Tensor:
            work.wait()
            return gathered

        return finish

    def all_gather(self, local: Tensor) -> Tensor:
        return self.start_all_gather(local)()

    def reduce_scatter(self, gathered: Tensor) -> Tensor:
        """The adjoint of `all_gather`."""
        local = gathered.new_empty(len(gathered) // self.cp_size, *gathered.shape[1:])
        _reduce_scatter(local, gathered, group=self.group)
        return local

    def _attention_work(self, block: int) -> int:
        return sum(piece.length * (2 * piece.before + piece.length + 1) for piece in self._cut(block, 0).pieces)

    def _cut(self, index: int, local_start: int) -> Block:
        first = index * self.block_tokens
        last = first + self.block_tokens
        pieces = []
        sample = bisect_right(self._edges, first) - 1
        while self._edges[sample] < last:
            begin, end = self._edges[sample : sample + 2]
            start, stop = max(begin, first), min(end, last)
            pieces.append(Piece(local_start + start - first, stop - start, start - begin, end - stop))
            sample += 1
        return Block(index, local_start, tuple(pieces))

    def _host_token_index(self) -> NDArray[np.int64]:
        within = np.arange(self.block_tokens, dtype=np.int64)
        return np.concatenate([block.index * self.block_tokens + within for block in self.blocks])


def upload(array: NDArray[Any], device: torch.device | str) -> Tensor:
    """Copy a host array to `device` without waiting for the work queued there."""
    host = torch.from_numpy(array)
    if torch.device(device).type == "cuda" and detect_fake_mode() is None:
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: SequenceLayout) -> Tensor:
        ctx.layout = layout
        return torch.cat(layout.stream_blocks(layout.all_gather(local)))[: layout.total_tokens]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layout.shard(grad), None
