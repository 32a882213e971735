"""The KDA mixer, with heads split over TP and tokens over CP."""

from functools import partial

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import (
    MegatronConfig,
    Pack,
    column_linear,
    marked,
    new_parameter,
    row_linear,
    run_core,
    whole_linear,
)
from slimecp.ops import KernelCheck, causal_conv1d, check_kimi_backend, gated_rms_norm, kimi_delta_rule


class KimiDeltaAttention(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.KimiDeltaAttention) -> None:
        super().__init__()
        self.config, self.heads, self.dim = config, spec.shape.value_heads // groups.tp.size(), spec.shape.key_dim
        width, dtype, split = self.heads * self.dim, config.params_dtype, partial(marked, tensor_model_parallel=True)

        self.in_proj = column_linear(config, groups, spec.projected_size)
        self.conv_weight = split(new_parameter(3 * width, spec.shape.conv_width, dtype=dtype))
        self.f_a_proj, self.g_a_proj = (whole_linear(config, self.dim, "latents") for _ in range(2))
        widening = partial(column_linear, config, groups, spec.mixed_size, result="gates", inputs=self.dim)
        self.f_b_proj, self.g_b_proj = widening(), widening()
        # As engines keep them: rounding would change every decay.
        self.A_log, self.dt_bias = (split(new_parameter(size, dtype=torch.float32)) for size in (self.heads, width))
        self.norm_weight = marked(new_parameter(self.dim, dtype=dtype), sum_gradients_across_tp_domain=True)
        self.o_proj = row_linear(config, groups, spec.mixed_size)

    @staticmethod
    def check_kernels(spec: blocks.KimiDeltaAttention, _: blocks.Architecture, tp: int, check: KernelCheck) -> None:
        shape = spec.shape.value_heads // tp, spec.shape.key_dim, spec.shape.conv_width
        check_kimi_backend(check.backend, *shape, check.dtype, check.device, check.cp_size)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        """hidden is [T, 1, H], or its share of T under sequence parallelism."""
        mixed = run_core(self.config, partial(self._mix, pack=pack), *self._projected(hidden))
        return self.o_proj(mixed.unsqueeze(1))[0]

    def _projected(self, hidden: Tensor) -> list[Tensor]:
        gates = (self.f_a_proj, self.f_b_proj), (self.g_a_proj, self.g_b_proj)
        widened = [widen(narrow(hidden)[0])[0].view(-1, self.heads, self.dim) for narrow, widen in gates]
        return [self.in_proj(hidden)[0].squeeze(1), *widened]

    def _mix(self, projected: Tensor, a: Tensor, gate: Tensor, pack: Pack) -> Tensor:
        backend, by_head = self.config.gdn_backend, (self.heads, self.dim)
        qkv, b = projected.split([len(self.conv_weight), self.heads], -1)
        q, k, v = causal_conv1d(qkv, self.conv_weight, pack.layout, backend).unflatten(1, (3, *by_head)).unbind(1)
        out = kimi_delta_rule(q, k, v, a, b, self.A_log, self.dt_bias.view(by_head), pack.layout, backend)
        return gated_rms_norm(out, gate, self.norm_weight, self.config.layernorm_epsilon, backend, "sigmoid").flatten(1)
