"""The Gated DeltaNet mixer, with heads split over TP and tokens over CP."""

from functools import partial

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import MegatronConfig, Pack, column_linear, marked, new_parameter, row_linear, run_core
from slimecp.ops import KernelCheck, causal_conv1d, check_backend, delta_gates, gated_delta_rule, gated_rms_norm


class GatedDeltaNet(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.GatedDeltaNet) -> None:
        super().__init__()
        self.config, self.shape = config, spec.shape
        ranks, dtype = groups.tp.size(), config.params_dtype
        heads = self.shape.value_heads // ranks
        key_size, value_size = self.shape.key_heads // ranks * self.shape.key_dim, heads * self.shape.value_dim
        self.qkv_sizes = [key_size, key_size, value_size]
        self.input_sizes = [sum(self.qkv_sizes), value_size, heads, heads]  # qkv, z, b, a

        self.in_proj = column_linear(config, groups, sum(self.input_sizes) * ranks)
        split = partial(marked, tensor_model_parallel=True)
        self.conv_weight = split(new_parameter(sum(self.qkv_sizes), self.shape.conv_width, dtype=dtype))
        self.dt_bias = split(new_parameter(heads, dtype=dtype))
        # Released checkpoints keep these two in float32; rounding A_log would change every decay.
        self.A_log = split(new_parameter(heads, dtype=torch.float32))
        self.norm_weight = marked(
            new_parameter(self.shape.value_dim, dtype=torch.float32), sum_gradients_across_tp_domain=True
        )
        self.out_proj = row_linear(config, groups, value_size * ranks)

    @staticmethod
    def check_kernels(spec: blocks.GatedDeltaNet, _: blocks.Architecture, tp: int, check: KernelCheck) -> None:
        shape = spec.shape
        heads = (shape.key_heads // tp, shape.value_heads // tp, shape.key_dim, shape.value_dim)
        check_backend(check.backend, *heads, shape.conv_width, check.dtype, check.device, check.cp_size)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        """hidden is [T, 1, H], or its share of T under sequence parallelism."""
        projected = self.in_proj(hidden)[0].squeeze(1)
        return self.out_proj(run_core(self.config, partial(self._mix, pack=pack), projected).unsqueeze(1))[0]

    def _mix(self, projected: Tensor, pack: Pack) -> Tensor:
        backend = self.config.gdn_backend
        key_heads, value_heads = (-1, self.shape.key_dim), (-1, self.shape.value_dim)
        qkv, z, b, a = projected.split(self.input_sizes, -1)
        q, k, v = causal_conv1d(qkv, self.conv_weight, pack.layout, backend).split(self.qkv_sizes, -1)
        q, k, v = q.unflatten(-1, key_heads), k.unflatten(-1, key_heads), v.unflatten(-1, value_heads)
        log_decay, beta = delta_gates(b, a, self.A_log, self.dt_bias, backend)
        output = gated_delta_rule(q, k, v, log_decay, beta, pack.layout, backend)
        gate = z.unflatten(-1, value_heads)
        return gated_rms_norm(output, gate, self.norm_weight, self.config.layernorm_epsilon, backend).flatten(1)
