"""Retention's torch back end: one chunk at a time, all heads at once. It holds no state but the running one."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from slimecp.ops.backend import accumulator_dtype
from slimecp.ops.retention.scan import Read, RetentionScan, Sweep
from slimecp.ops.scan.spans import Span

CHUNK = 128


class _Chunk(NamedTuple):
    tokens: slice
    pairs: Tensor  # [H, reader, writer]
    read: Tensor  # [H, tokens, 1]: on the state that enters
    write: Tensor  # [H, tokens, 1]: on what a token adds to the state that leaves
    whole: Tensor  # [H, 1, 1]

    def load(self, x: Tensor) -> Tensor:
        return x[self.tokens].transpose(0, 1).to(self.pairs.dtype)

    def advance(self, state: Tensor | None, keys: Tensor, values: Tensor) -> Tensor:
        written = (keys * self.write).mT
        return written @ values if state is None else (state * self.whole).baddbmm_(written, values)


class TorchRetention(RetentionScan):
    def summarise(self, sweep: Sweep, summaries: Tensor) -> None:
        for span in self.plan.spans:
            if span.links(not sweep.reverse):
                state = None
                for chunk in self._chunks(span, sweep.reverse):
                    state = chunk.advance(state, chunk.load(sweep.keys), chunk.load(sweep.values))
                assert state is not None
                summaries[span.slot, ..., : self.value_dim] = state

    def read(self, sweep: Sweep, incoming: Tensor, reads: Sequence[Read]) -> list[Tensor]:
        results = [sweep.keys.new_empty((sweep.keys if read.transposed else sweep.values).shape) for read in reads]
        for span in self.plan.spans:
            state = incoming[span.slot] if span.links(sweep.reverse) else None
            for index, chunk in enumerate(self._chunks(span, sweep.reverse), start=1):
                keys, values = chunk.load(sweep.keys), chunk.load(sweep.values)
                for read, result in zip(reads, results, strict=True):
                    queries = chunk.load(read.queries)
                    matched, collected = (values, keys) if read.transposed else (keys, values)
                    out = (queries @ matched.mT).mul_(chunk.pairs) @ collected
                    if state is not None:
                        out.baddbmm_(queries * chunk.read, state.mT if read.transposed else state)
                    result[chunk.tokens] = out.transpose(0, 1)
                if index * CHUNK < span.length:
                    state = chunk.advance(state, keys, values)
        return results

    @cached_property
    def _decays(self) -> tuple[Tensor, Tensor]:
        """d^i as [H, CHUNK + 1, 1], and d^(i-j) where i >= j as [H, CHUNK, CHUNK]."""
        log_decay = self.inputs.log_decay.to(accumulator_dtype(self.inputs.v))[:, None, None]
        steps = torch.arange(CHUNK + 1, device=log_decay.device)
        distances = (steps[:-1, None] - steps[:-1]).clamp_(min=0)
        return (log_decay * steps[:, None]).exp(), (log_decay * distances).exp().tril_()

    def _chunks(self, span: Span, reverse: bool) -> Iterator[_Chunk]:
        powers, pairs = self._decays
        starts = range(span.start, span.start + span.length, CHUNK)
        for start in reversed(starts) if reverse else starts:
            size = min(CHUNK, starts.stop - start)
            rising, falling, lower = powers[:, 1 : size + 1], powers[:, :size].flip(1), pairs[:, :size, :size]
            factors = (lower.mT, falling, rising) if reverse else (lower, rising, falling)
            yield _Chunk(slice(start, start + size), *factors, powers[:, size : size + 1])
