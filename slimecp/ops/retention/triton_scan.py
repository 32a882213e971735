"""Retention's Triton back end: allocates the buffers and launches the kernels. The selective scan shares it."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from slimecp.ops.kernels.launch import card_of, cdiv, dense_rows, launch, tile_size
from slimecp.ops.kernels.retention import read_kernel, sweep_kernel
from slimecp.ops.local_blocks import upload
from slimecp.ops.retention.scan import DecayingScan, Inputs, Read, RetentionScan, Sweep

_REGISTERS = 255


class TritonSweeps[Tensors: tuple[Tensor, ...]](DecayingScan[Tensors]):
    """A pass holds one state per chunk, and saves none. The tiles of the heads fill the card, so spans stay whole."""

    per_token: ClassVar[bool] = False  # whether `_decays` has each token's own, and not one for each head

    @property
    @abstractmethod
    def _decays(self) -> Tensor: ...

    @property
    @abstractmethod
    def _chunk(self) -> int: ...

    def summarise(self, sweep: Sweep, summaries: Tensor) -> None:
        if any(span.links(not sweep.reverse) for span in self.plan.spans):
            self._sweep(sweep, summaries, None)

    def _chunk_states(self, sweep: Sweep, incoming: Tensor) -> Tensor:
        """The state that enters each chunk."""
        states = sweep.keys.new_empty(len(self._tables[1]), self.value_heads, self.key_dim, self._state_row)
        self._sweep(sweep, incoming, states)
        return states

    def _read(self, sweep: Sweep, states: Tensor, read: Read, skips: Tensor | None = None) -> Tensor:
        queries, chunks = dense_rows(read.queries), self._tables[1]
        matched, collected = (sweep.values, sweep.keys) if read.transposed else (sweep.keys, sweep.values)
        out = collected.new_empty(collected.shape)
        launch(
            read_kernel, (len(chunks) * self.key_heads,),
            queries, matched, collected, self._decays, skips, chunks, states, out,
            queries.stride(0), matched.stride(0), collected.stride(0), DQ=queries.shape[2], DO=out.shape[2],
            BQ=min(tile_size(queries.shape[2]), self._chunk // 2), BO=min(tile_size(out.shape[2]), self._chunk),
            REVERSE=sweep.reverse, TRANSPOSED=read.transposed, PER_TOKEN=self.per_token, **self._constants,
            num_warps=self._chunk // 16,
        )  # fmt: skip
        return out

    def _sweep(self, sweep: Sweep, edges: Tensor, states: Tensor | None) -> None:
        keys, values = dense_rows(sweep.keys), dense_rows(sweep.values)
        rows = min(tile_size(self.key_dim), 256 // keys.element_size())
        columns = min(tile_size(self.value_dim), 64)
        across = self.value_heads * cdiv(self.value_dim, columns)
        if across * cdiv(self.key_dim, rows) < card_of(keys).multiprocessors:  # too few tiles for one long sample
            rows = min(rows, 64)
        launch(
            sweep_kernel, (len(self.plan.spans) * across * cdiv(self.key_dim, rows),),
            keys, values, self._decays, self._tables[0], edges, states,
            keys.stride(0), values.stride(0), DK=self.key_dim, DV=self.value_dim, BK=rows, BV=columns,
            EDGE_ROW=edges.shape[-1], REVERSE=sweep.reverse, SUMMARY=states is None, PER_TOKEN=self.per_token,
            **self._constants, num_warps=4,
        )  # fmt: skip

    @property
    def _state_row(self) -> int:
        """Rows of the chunks' states are padded with zeros to 16 bytes, for full-width loads."""
        return 8 * cdiv(self.value_dim, 8)

    @property
    def _constants(self) -> dict[str, Any]:
        heads = {"HEADS": self.value_heads, "GROUP": self.value_heads // self.key_heads}
        tuning = {"STAGES": 2 if card_of(self.inputs[2]).capability < 90 else 3, "maxnreg": _REGISTERS}
        return heads | {"STATE_ROW": self._state_row, "CHUNK": self._chunk} | tuning

    @property
    def _tables(self) -> tuple[Tensor, Tensor]:
        """Spans: first token, length, first chunk, slot, links before, links after. Chunks: first token, length."""
        size, device = self._chunk, self.inputs[2].device
        if (key := ("retention", size, device)) not in self.plan.tables:
            spans: list[tuple[int, ...]] = []
            chunks: list[tuple[int, int]] = []
            for span in sorted(self.plan.spans, key=lambda span: -span.length):  # programs start in order
                spans.append((span.start, span.length, len(chunks), span.slot, len(span.earlier), len(span.later)))
                chunks += [(span.start + done, min(size, span.length - done)) for done in range(0, span.length, size)]
            self.plan.tables[key] = tuple(upload(np.array(rows, dtype=np.int64), device) for rows in (spans, chunks))
        return self.plan.tables[key]


class TritonRetention(TritonSweeps[Inputs], RetentionScan):
    def read(self, sweep: Sweep, incoming: Tensor, reads: Sequence[Read]) -> list[Tensor]:
        sweep = Sweep(dense_rows(sweep.keys), dense_rows(sweep.values), sweep.reverse)
        states = self._chunk_states(sweep, incoming)
        return [self._read(sweep, states, read) for read in reads]

    @property
    def _decays(self) -> Tensor:
        return self.inputs.log_decay.float().contiguous()

    @cached_property
    def _chunk(self) -> int:
        """Long, because a state is as large as hundreds of tokens. fp32 tiles of that length would not fit."""
        dtype = self.inputs.v.dtype
        if dtype == torch.float64:
            raise ValueError("Triton retention takes fp32, bf16 or fp16, got float64; use the torch back end")
        return 64 if dtype == torch.float32 else 128
