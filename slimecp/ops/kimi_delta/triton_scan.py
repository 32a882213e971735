"""KDA's Triton back end: the delta rule's scans, between two kernels of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from slimecp.ops.delta_rule.scan import Inputs as PerToken
from slimecp.ops.delta_rule.triton_scan import CHUNK, REGISTERS, TritonScan
from slimecp.ops.kernels.kimi_gradients import kimi_gradients_kernel
from slimecp.ops.kernels.kimi_prepare import kimi_prepare_kernel
from slimecp.ops.kernels.launch import launch, tile_size
from slimecp.ops.kimi_delta.scan import Inputs
from slimecp.ops.scan.spans import SpanPlan

_SLICE = 16  # key channels at a time, so that a level's terms fit in registers


class TritonKimi(TritonScan):
    """The log-decays never lie in memory. Backward makes the decayed queries and keys again, rather than save them."""

    inputs_type: Any = Inputs
    inputs: Any
    channels = True

    def __init__(self, inputs: Any, plan: SpanPlan, saved: tuple[Tensor, ...] = ()) -> None:
        super().__init__(inputs, plan, saved)
        self.tiling = replace(self.tiling, stages=min(self.tiling.stages, 2))  # a stage has one more tile to hold

    def prepare_outputs(self) -> None:
        """Nothing is left: the queries share each level's decays with the keys."""

    def summarise_bwd(self, d_out: Tensor, summaries: Tensor) -> None:
        self._decay(pairs=False)
        super().summarise_bwd(d_out, summaries)

    @property
    def _factor_count(self) -> int:
        return 2 * CHUNK + self.shape["BK"]

    def _prepare(self, *, keys: bool, queries: bool) -> None:
        self._decay(pairs=True)

    def _decay(self, *, pairs: bool) -> None:
        decayed = self.inputs.k.new_empty(len(self.inputs.k), 3, self.key_heads, self.key_dim)
        self.scanned = decayed[:, 0], decayed[:, 1:]
        self._on_chunks(kimi_prepare_kernel, decayed, *self.saved[:3], PAIRS=pairs)

    def _finish_gradients(self, grads: PerToken, d_out: Tensor, d_states: Tensor) -> Sequence[Tensor]:
        v, (log_rates, step_bias) = self.inputs.v, self.inputs[5:]
        d_weights = v.new_empty(len(self.tables.chunks), self.key_heads, self.key_dim + 1, dtype=torch.float32)
        self._on_chunks(
            kimi_gradients_kernel, v, d_out, self.scanned[0], self.errors, self.states, d_states, *self.saved[1:3],
            *grads, d_weights, v_stride=v.stride(0), d_out_stride=d_out.stride(0), DV=self.value_dim,
            BV=tile_size(self.value_dim),
        )  # fmt: skip
        sums = d_weights.sum(0)
        return *grads, sums[:, -1].to(log_rates.dtype), sums[:, :-1].to(step_bias.dtype)

    def _on_chunks(self, kernel: Any, *buffers: Tensor, **constants: Any) -> None:
        q, k, _, a, b, log_rates, step_bias = self.inputs
        launch(
            kernel, (len(self.tables.chunks), self.key_heads),
            q, k, a, b, log_rates.contiguous(), step_bias.contiguous(), self.tables.chunks, *buffers,
            q_stride=q.stride(0), k_stride=k.stride(0), a_stride=a.stride(0), b_stride=b.stride(0), **self.shape,
            BC=_SLICE, **constants, num_warps=4, num_stages=1, maxnreg=REGISTERS,
        )  # fmt: skip
