"""The Triton back end: divides the work to fill the card, allocates the buffers and launches the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from slimecp.ops.delta_rule.scan import Inputs, Scan
from slimecp.ops.kernels import tiles
from slimecp.ops.kernels.delta_gradients import gradients_kernel
from slimecp.ops.kernels.delta_prepare import prepare_kernel
from slimecp.ops.kernels.delta_scans import OUTPUTS, STATES, SUMMARY, merge_kernel, scan_bwd_kernel, scan_fwd_kernel
from slimecp.ops.kernels.launch import Card, card_of, cdiv, dense_rows, launch, tile_size
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.local_blocks import upload
from slimecp.ops.scan.spans import SpanPlan, plan_spans

CHUNK = tiles.CHUNK.value
MAX_HEAD_DIM = 128
_MIN_SPAN = 8 * CHUNK  # below this, folding a summary costs about what scanning the tokens would
_MIN_SPANS = 4  # a split span is scanned twice, so fewer parts gain nothing
REGISTERS = 255  # unless told, ptxas may answer a shortage by using 32 and spilling the rest


@dataclass(frozen=True)
class _Tiling:
    """Launch settings. They follow from the card, dtype, head shapes and use of CP, never from the length."""

    rows: int  # of the transposed state, per scan program
    warps: int
    stages: int  # of the scans' load pipeline
    columns: int  # of the values, per step of the gradients kernel
    gradient_stages: int

    @staticmethod
    def choose(v: Tensor, blocks: int) -> "_Tiling":
        return _Tiling._for(card_of(v), *v.shape[1:], v.element_size() == 4 and not v.is_cpu, blocks)

    @staticmethod
    @cache
    def _for(card: Card, heads: int, value_dim: int, wide: bool, blocks: int) -> "_Tiling":
        if wide:
            tiling = _Tiling(rows=32, warps=8, stages=1, columns=16, gradient_stages=1)
        elif card.capability == 90:  # a warp group per 64 rows; with too many heads to split spans, split those
            rows = 64 if card.multiprocessors // heads in range(2 * blocks, _MIN_SPANS) else 128
            tiling = _Tiling(rows, 8 if min(rows, value_dim) > 64 else 4, stages=3, columns=128, gradient_stages=2)
        elif card.capability // 10 == 10:  # 128 rows would overflow tensor memory
            tiling = _Tiling(rows=64, warps=8, stages=3, columns=64, gradient_stages=1)
        else:  # both operands of a product sit in registers
            tiling = _Tiling(rows=64, warps=8, stages=2, columns=32, gradient_stages=2)
        widest = tile_size(value_dim)
        return replace(tiling, rows=min(tiling.rows, widest), columns=min(tiling.columns, widest))


def plan_for_card(layout: SequenceLayout, inputs: Sequence[Tensor]) -> SpanPlan:
    """Split long pieces until a scan has about one program for each multiprocessor. `inputs` begin with q, k and v."""
    k, v = inputs[1:3]
    _, heads, value_dim = v.shape
    if max(k.shape[2], value_dim) > MAX_HEAD_DIM or v.dtype == torch.float64:
        raise ValueError(
            f"the Triton delta rule takes heads of up to {MAX_HEAD_DIM} in fp32, bf16 or fp16, got "
            f"{k.shape[2]} and {value_dim} in {v.dtype}; use the torch back end"
        )
    tiling = _Tiling.choose(v, len(layout.blocks))
    spans = card_of(v).multiprocessors // (heads * cdiv(value_dim, tiling.rows))
    if spans < _MIN_SPANS:
        return plan_spans(layout)
    per_block = spans // len(layout.blocks)
    limit = max(_MIN_SPAN, CHUNK * cdiv(layout.block_tokens, per_block * CHUNK))
    return plan_spans(layout, layout.span_limit or limit, CHUNK)


@dataclass(frozen=True)
class _Tables:
    """The plan as int64 device tensors."""

    chunks: Tensor  # first token, length
    spans: Tensor  # first token, length, first chunk, slot, start of earlier links, of later links, their end
    merges_fwd: Tensor  # slot, start of links, their end, whether M is wanted
    merges_bwd: Tensor
    links: Tensor

    @staticmethod
    def build(plan: SpanPlan, device: torch.device) -> "_Tables":
        chunks: list[tuple[int, int]] = []
        links: list[int] = [0]  # never empty, so that it has an address

        def place(new: tuple[int, ...]) -> tuple[int, int]:
            links.extend(new)
            return len(links) - len(new), len(links)

        spans = []
        for span in sorted(plan.spans, key=lambda span: -span.length):  # programs start in order: longest first
            spans.append((span.start, span.length, len(chunks), span.slot, *place(span.earlier), place(span.later)[1]))
            chunks += [(span.start + done, min(CHUNK, span.length - done)) for done in range(0, span.length, CHUNK)]
        merges = [[(m.slot, *place(m.links), m.transition) for m in ms] for ms in (plan.merges_fwd, plan.merges_bwd)]
        return _Tables(*(upload(np.array(rows, dtype=np.int64), device) for rows in (chunks, spans, *merges, links)))


class TritonScan(Scan):
    """Saves the chunks' inverses, scores and factors, and one state per span. Backward recomputes the other states."""

    channels = False  # whether each key channel has its own decay

    def __init__(self, inputs: Inputs, plan: SpanPlan, saved: tuple[Tensor, ...] = ()) -> None:
        super().__init__(self.inputs_type(*map(dense_rows, inputs)), plan, saved)
        self.scanned = self.inputs.q, self.inputs.k
        v = inputs.v
        if v.device not in plan.tables:
            plan.tables[v.device] = _Tables.build(plan, v.device)
        self.tables: _Tables = plan.tables[v.device]
        self.linked = any(span.slot >= 0 for span in plan.spans)
        self.shape = {"HEADS": self.value_heads, "DK": self.key_dim, "BK": tile_size(self.key_dim)}
        self.group = self.value_heads // self.key_heads
        self.tiling = _Tiling.choose(v, blocks=2 if plan.shared_slots else 1)

    def summarise_fwd(self, summaries: Tensor) -> None:
        v = self.inputs.v
        entries = len(self.tables.chunks), self.value_heads
        inverses, scores = v.new_empty(*entries, CHUNK, CHUNK), v.new_empty(*entries, CHUNK, CHUNK)
        factors = v.new_empty(*entries, self._factor_count, dtype=torch.float32)
        self.saved = (inverses, scores, factors, self.new_states(self.plan.slots, self.value_dim))
        self._prepare(keys=True, queries=not self.plan.shared_slots)
        if self.linked:
            self._scan_fwd(SUMMARY, summaries, summaries, v, v)
        self._merge(summaries, self.tables.merges_fwd, reverse=False)

    def prepare_outputs(self) -> None:
        if self.plan.shared_slots:
            self._prepare(keys=False, queries=True)

    def outputs(self, summaries: Tensor, gathered: Tensor) -> Tensor:
        out = self.inputs.v.new_empty(self.inputs.v.shape)
        self._scan_fwd(OUTPUTS, summaries, gathered, out, out)
        return out

    def keep(self, summaries: Tensor) -> Tensor:
        return summaries  # backward overwrites B in place, which spares two copies

    def restore(self, kept: Tensor) -> Tensor:
        return kept

    def summarise_bwd(self, d_out: Tensor, summaries: Tensor) -> None:
        if self.linked:
            self._scan_bwd(SUMMARY, dense_rows(d_out), summaries, summaries, d_out, d_out)
        self._merge(summaries, self.tables.merges_bwd, reverse=True)

    def recompute(self) -> None:
        v, incoming = self.inputs.v, self.saved[3]
        self.errors = v.new_empty(v.shape)
        self.states = v.new_empty(len(self.tables.chunks), self.value_heads, self.value_dim, self.key_dim)
        self._scan_fwd(STATES, incoming, incoming, self.errors, self.states)

    def gradients(self, d_out: Tensor, summaries: Tensor, gathered: Tensor) -> Sequence[Tensor]:
        grads, d_out = Inputs(*(x.new_empty(x.shape) for x in self.inputs[:5])), dense_rows(d_out)
        d_states = torch.empty_like(self.states)
        self._scan_bwd(STATES, d_out, summaries, gathered, grads.v, d_states)
        return self._finish_gradients(grads, d_out, d_states)

    def _finish_gradients(self, grads: Inputs, d_out: Tensor, d_states: Tensor) -> Sequence[Tensor]:
        q, k, _, _, beta = self.inputs
        launch(
            gradients_kernel, (len(self.tables.chunks), self.key_heads),
            q, k, beta, d_out, grads.v, self.errors, self.states, d_states, self.saved[2], self.tables.chunks,
            grads.q, grads.k, grads.g, grads.beta, q.stride(0), k.stride(0), beta.stride(0), d_out.stride(0),
            **self.shape, GROUP=self.group, DV=self.value_dim, BV=self.tiling.columns,
            BG=next_power_of_2(self.group), STAGES=self.tiling.gradient_stages, num_warps=8, maxnreg=REGISTERS,
        )  # fmt: skip
        return grads

    def parts(self, summaries: Tensor) -> Sequence[Tensor]:
        return super().parts(summaries.view(*summaries.shape[:-2], summaries.shape[-1], self.key_dim).mT)

    @property
    def _factor_count(self) -> int:
        return tiles.FACTORS.value * CHUNK

    def _prepare(self, *, keys: bool, queries: bool) -> None:
        """No summary reads the queries' terms, so under context parallelism they wait until the summaries travel."""
        q, k, v, g, beta = self.inputs
        launch(
            prepare_kernel, (len(self.tables.chunks), self.key_heads), q, k, g, beta, self.tables.chunks,
            *self.saved[:3], q.stride(0), k.stride(0), g.stride(0), beta.stride(0), **self.shape, GROUP=self.group,
            KEYS=keys, QUERIES=queries, num_warps=4 if card_of(v).capability == 90 else 8, num_stages=1,
            maxnreg=REGISTERS,
        )  # fmt: skip

    def _scan_fwd(self, mode: Any, summaries: Tensor, gathered: Tensor, out: Tensor, states: Tensor) -> None:
        """A mode ignores the tensors that it has no use for."""
        rows = self.value_dim + (self.key_dim if mode is SUMMARY else 0)
        self._scan(scan_fwd_kernel, mode, rows, self.inputs.v, summaries, gathered, self.saved[3], out, states)

    def _scan_bwd(
        self, mode: Any, d_out: Tensor, summaries: Tensor, gathered: Tensor, d_v: Tensor, d_states: Tensor
    ) -> None:
        self._scan(scan_bwd_kernel, mode, self.value_dim, d_out, summaries, gathered, d_v, d_states)

    def _scan(self, kernel: Any, mode: Any, rows: int, values: Tensor, *buffers: Tensor) -> None:
        q, k = self.scanned
        launch(
            kernel, (len(self.plan.spans) * self.value_heads, cdiv(rows, self.tiling.rows)),
            q, k, values, *self.saved[:3], self.tables.spans, self.tables.links, *buffers,
            q.stride(0), k.stride(0), values.stride(0), **self.shape, GROUP=self.group, DV=self.value_dim,
            BV=self.tiling.rows, MODE=mode.value, STAGES=self.tiling.stages, CHANNELS=self.channels,
            num_warps=self.tiling.warps, maxnreg=REGISTERS,
        )  # fmt: skip

    def _merge(self, summaries: Tensor, merges: Tensor, *, reverse: bool) -> None:
        if len(merges):
            rows = 32  # few merges, so small tiles
            launch(
                merge_kernel, (len(merges) * self.value_heads, cdiv(self.value_dim + self.key_dim, rows)),
                self.inputs.k, summaries, merges, self.tables.links,
                **self.shape, DV=self.value_dim, BV=rows, REVERSE=reverse, num_warps=8, maxnreg=REGISTERS,
            )  # fmt: skip
