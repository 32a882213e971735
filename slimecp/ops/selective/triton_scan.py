"""The selective scan's Triton back end. Retention's kernels carry the states and compute the outputs."""

import numpy as np
import torch
from torch import Tensor

from slimecp.ops.kernels.launch import card_of, cdiv, dense_rows, launch, tile_size
from slimecp.ops.kernels.retention import FACTORS
from slimecp.ops.kernels.selective import fold_kernel, selective_gradients_kernel, steps_kernel, weight_sums_kernel
from slimecp.ops.local_blocks import upload
from slimecp.ops.retention.scan import Read, Sweep
from slimecp.ops.retention.triton_scan import TritonSweeps
from slimecp.ops.scan.spans import SpanPlan
from slimecp.ops.selective.scan import CHUNK, Inputs

_STEP_HEADS, _FOLD_ELEMENTS, _SUMMED_CHUNKS = 16, 1024, 256
# By a card's generation: the width of a tile of keys, and the warps, with which no register spills.
_GRADIENT_SETTINGS = {8: (64, 8), 9: (64, 4)}


class TritonSelective(TritonSweeps[Inputs]):
    """It saves the factors and the spans' first states."""

    inputs_type = Inputs
    per_token = True

    def __init__(self, inputs: Inputs, plan: SpanPlan, saved: tuple[Tensor, ...] = ()) -> None:
        if inputs.v.dtype == torch.float64:
            raise ValueError("the Triton selective scan takes fp32, bf16 or fp16, got float64; use the torch back end")
        super().__init__(Inputs(*map(dense_rows, inputs[:4]), *(x.contiguous() for x in inputs[4:])), plan, saved)
        self.writes = Sweep(self.inputs.k, self.inputs.v, reverse=False)

    def summarise_fwd(self, summaries: Tensor) -> None:
        inputs, chunks, heads = self.inputs, self._tables[1], self.value_heads
        factors = inputs.dt.new_empty(len(chunks), heads, FACTORS.value, CHUNK, dtype=torch.float32)
        launch(
            steps_kernel, (len(chunks), cdiv(heads, _STEP_HEADS)),
            inputs.dt, inputs.log_rates, inputs.step_bias, chunks, factors, inputs.dt.stride(0),
            HEADS=heads, BH=_STEP_HEADS, CHUNK=CHUNK,
        )  # fmt: skip
        self.saved = (factors,)
        self.summarise(self.writes, summaries)

    def outputs(self, summaries: Tensor, gathered: Tensor) -> Tensor:
        incoming = self._folded(summaries, gathered, reverse=False)
        self.saved += (incoming,)
        states = self._chunk_states(self.writes, incoming)
        return self._read(self.writes, states, Read(self.inputs.q), self.inputs.skips)

    def summarise_bwd(self, d_out: Tensor, summaries: Tensor) -> None:
        self.reads = Sweep(self.inputs.q, dense_rows(d_out), reverse=True)
        self.summarise(self.reads, summaries)

    def recompute(self) -> None:
        self.states = self._chunk_states(self.writes, self.saved[1])

    def gradients(self, d_out: Tensor, summaries: Tensor, gathered: Tensor) -> list[Tensor]:
        inputs, chunks = self.inputs, self._tables[1]
        d_states = self._chunk_states(self.reads, self._folded(summaries, gathered, reverse=True))
        rows, results = (*inputs[:3], self.reads.values), [x.new_empty(x.shape) for x in inputs]
        d_weights = self._decays.new_empty(len(chunks), 3, self.value_heads)
        key_tile, warps = _GRADIENT_SETTINGS.get(card_of(inputs.v).capability // 10, (32, 4))
        launch(
            selective_gradients_kernel, (len(chunks) * self.key_heads,),
            *rows, self._decays, inputs.log_rates, inputs.skips, chunks, self.states, d_states, *results[:4],
            d_weights,
            *(x.stride(0) for x in rows), DK=self.key_dim, DV=self.value_dim, BK=min(tile_size(self.key_dim), key_tile),
            BV=min(tile_size(self.value_dim), 32), **self._constants, num_warps=warps,
        )  # fmt: skip
        heads = self.value_heads
        launch(weight_sums_kernel, (heads,), d_weights, *results[4:], len(chunks), HEADS=heads, ROWS=_SUMMED_CHUNKS)
        return results

    @property
    def _decays(self) -> Tensor:
        return self.saved[0]

    @property
    def _chunk(self) -> int:
        """Half of retention's, because backward holds three squares at once."""
        return CHUNK

    def _folded(self, summaries: Tensor, gathered: Tensor, reverse: bool) -> Tensor:
        """As `edge_states`, in one launch however many ranks there are."""
        edges, rows = self.new_states(self.plan.slots, self.value_dim), self.value_heads * self.key_dim
        folds, links = self._fold_tables(reverse)
        launch(
            fold_kernel, (len(folds), cdiv(rows * self.value_dim, _FOLD_ELEMENTS)),
            summaries, gathered, folds, links, edges, ROWS=rows, DV=self.value_dim, TILE=_FOLD_ELEMENTS,
        )  # fmt: skip
        return edges

    def _fold_tables(self, reverse: bool) -> tuple[Tensor, Tensor]:
        """For each linked span: its slot, and where its links start and stop. And those links."""
        device = self.inputs.v.device
        if (key := ("folds", reverse, device)) not in self.plan.tables:
            folds, links = [], list[int]()
            for span in self.plan.spans:
                if own := span.links(reverse):
                    folds.append((span.slot, len(links), len(links) + len(own)))
                    links += own
            self.plan.tables[key] = tuple(upload(np.array(rows, dtype=np.int64), device) for rows in (folds, links))
        return self.plan.tables[key]
