"""The torch back end: walks the spans in batches of chunks that fit the cache, and saves one state per batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slimecp.ops.backend import accumulator_dtype
from slimecp.ops.delta_rule.scan import Inputs, Scan
from slimecp.ops.delta_rule.torch_chunks import Chunks
from slimecp.ops.local_blocks import upload
from slimecp.ops.scan.spans import Span

_BATCH_ELEMENTS = 2**18  # of v


@dataclass(frozen=True)
class _Batch:
    """Consecutive chunks. No chunk mixes spans, so a span's last chunk is padded."""

    tokens: slice
    size: int  # of a chunk
    rows: Tensor | None  # each token's place among the padded rows; None if there is no padding
    opens: tuple[Span | None, ...]  # per chunk, the span that starts with it
    closes: tuple[Span | None, ...]  # per chunk, the span that ends with it

    def load(self, x: Tensor, key_heads: int) -> Tensor:
        """[T, heads, ...] -> [chunks, key heads, heads per key head, tokens, ...]"""
        x = x[self.tokens]
        if self.rows is not None:
            x = x.new_zeros(len(self.opens) * self.size, *x.shape[1:]).index_copy_(0, self.rows, x)
        x = x.unflatten(1, (key_heads, -1)).unflatten(0, (-1, self.size)).movedim(1, 3)
        return x.contiguous().to(accumulator_dtype(x))

    def store(self, chunked: Tensor, target: Tensor) -> None:
        source = chunked.flatten(1, 2).movedim(2, 1)
        if self.rows is None:
            target[self.tokens].unflatten(0, (-1, self.size)).copy_(source)
        else:
            target[self.tokens] = source.flatten(0, 1).index_select(0, self.rows)


def _cut(spans: Iterable[Span], size: int, chunks_per_batch: int, device: torch.device) -> list[_Batch]:
    chunks = [
        (span, start, min(start + size, span.start + span.length))
        for span in spans
        for start in range(span.start, span.start + span.length, size)
    ]
    batches = []
    for first in range(0, len(chunks), chunks_per_batch):
        batch = chunks[first : first + chunks_per_batch]
        real = np.arange(size) < np.array([stop - start for _, start, stop in batch])[:, None]
        batches.append(
            _Batch(
                tokens=slice(batch[0][1], batch[-1][2]),
                size=size,
                rows=None if real.all() else upload(np.flatnonzero(real), device),
                opens=tuple(span if start == span.start else None for span, start, _ in batch),
                closes=tuple(span if stop == span.start + span.length else None for span, _, stop in batch),
            )
        )
    return batches


class TorchScan(Scan):
    chunks_type, largest_chunk = Chunks, 64
    _ahead: Chunks | None = None  # the terms of the batch that comes next, if they were made early

    def summarise_fwd(self, summaries: Tensor) -> None:
        for span in self.plan.spans:
            if not span.later:
                continue
            # M is what becomes of an identity state when all values are zero, so it rides along as more columns.
            extra = self.key_dim if span.earlier else 0
            state = summaries[span.slot, ..., : self.value_dim + extra].zero_()
            state[..., self.value_dim :].diagonal(dim1=1, dim2=2).fill_(1)
            for batch in self._batches([span]):
                v = F.pad(batch.load(self.inputs.v, self.key_heads), (0, extra))
                states, _ = self._chunks(batch).scan_fwd(v, [state] + [None] * (len(v) - 1))
                state.copy_(states[-1].flatten(0, 1))

    def prepare_outputs(self) -> None:
        self._work_ahead(0)

    def outputs(self, summaries: Tensor, gathered: Tensor) -> Tensor:
        v = self.inputs.v
        out = v.new_empty(v.shape)
        batches = self._all_batches
        incoming = self.edge_states(gathered, reverse=False, summaries=summaries)
        # A batch that begins a sample needs no saved state.
        carried = self.new_states(sum(batch.opens[0] is None for batch in batches), self.value_dim)
        self.saved = (incoming, carried)
        slots, states = iter(carried), None
        for batch in batches:
            resets = self._resets(batch.opens, incoming, reverse=False)
            if states is not None and resets[0] is None:
                resets[0] = next(slots).copy_(states[-1].flatten(0, 1))
            chunks = self._chunks(batch)
            states, errors = chunks.scan_fwd(batch.load(v, self.key_heads), resets)
            batch.store(chunks.outputs(states, errors), out)
        return out

    def summarise_bwd(self, d_out: Tensor, summaries: Tensor) -> None:
        for span in self.plan.spans:
            if not span.earlier:
                continue
            d_state = summaries[span.slot, ..., : self.value_dim].zero_()
            for batch in reversed(self._batches([span])):
                resets = [None] * (len(batch.closes) - 1) + [d_state]
                d_states, _ = self._chunks(batch).scan_bwd(batch.load(d_out, self.key_heads), resets)
                d_state.copy_(d_states[0].flatten(0, 1))

    def recompute(self) -> None:
        self._work_ahead(-1)

    def gradients(self, d_out: Tensor, summaries: Tensor, gathered: Tensor) -> Inputs:
        grads = Inputs(*(x.new_empty(x.shape) for x in self.inputs))
        incoming, carried = self.saved
        d_outgoing = self.edge_states(gathered, reverse=True, summaries=summaries)
        slots, d_states = list(carried), None
        for batch in reversed(self._all_batches):
            resets = self._resets(batch.opens, incoming, reverse=False)
            if resets[0] is None:
                resets[0] = slots.pop()
            d_resets = self._resets(batch.closes, d_outgoing, reverse=True)
            if d_states is not None and d_resets[-1] is None:
                d_resets[-1] = d_states[0].flatten(0, 1)
            chunks, d_chunks = self._chunks(batch), batch.load(d_out, self.key_heads)
            states, errors = chunks.scan_fwd(batch.load(self.inputs.v, self.key_heads), resets)
            d_states, d_v = chunks.scan_bwd(d_chunks, d_resets)
            d_q, d_k, d_g, d_beta = chunks.gradients(d_chunks, d_v, errors, states, d_states)
            for chunked, target in zip((d_q, d_k, d_v, d_g, d_beta), grads, strict=True):
                batch.store(chunked, target)
        return grads

    def _batches(self, spans: Iterable[Span]) -> list[_Batch]:
        size = self.largest_chunk if self.key_dim > 64 else 32
        if 2 * len(self.inputs.v) <= size * len(self.plan.spans):  # short samples would be mostly padding
            size //= 2
        tokens = max(4 * self.key_dim, _BATCH_ELEMENTS // (self.value_heads * self.value_dim))
        return _cut(spans, size, -(-tokens // size), self.inputs.v.device)

    def _work_ahead(self, index: int) -> None:
        """One batch only, because the terms are several times as large as the inputs."""
        if self.plan.shared_slots:
            self._ahead = self._chunks(self._all_batches[index])
            _ = self._ahead.scores, self._ahead.read_q

    @cached_property
    def _all_batches(self) -> list[_Batch]:
        return self._batches(self.plan.spans)

    def _chunks(self, batch: _Batch) -> Chunks:
        if self._ahead:
            chunks, self._ahead = self._ahead, None
            return chunks
        q, k, g, beta = (batch.load(x, self.key_heads) for x in self.inputs[:2] + self.inputs[3:])
        return self.chunks_type(q, k, g.to(k.dtype), beta.to(k.dtype))

    def _resets(self, spans: Iterable[Span | None], edges: Tensor, *, reverse: bool) -> list[Tensor | None]:
        zero = edges.new_zeros(())
        return [None if span is None else edges[span.slot] if span.links(reverse) else zero for span in spans]
