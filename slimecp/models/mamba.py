"""The Mamba-2 mixer, with groups of heads split over TP and tokens over CP."""

from functools import partial

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import MegatronConfig, Pack, column_linear, marked, new_parameter, row_linear, run_core
from slimecp.ops import KernelCheck, causal_conv1d, check_mamba_backend, gated_group_norm, selective_scan


class Mamba2(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.Mamba2) -> None:
        super().__init__()
        ranks = groups.tp.size()
        self.config, self.heads, self.groups = config, spec.heads // ranks, spec.groups // ranks
        self.conv_sizes = [size // ranks for size in spec.conv_sizes.values()]
        values, channels = self.conv_sizes[0], sum(self.conv_sizes)
        self.input_sizes = [values, channels, self.heads]  # the gate, the convolution's input, the steps

        def split(*shape: int, dtype: torch.dtype = config.params_dtype) -> nn.Parameter:
            return marked(new_parameter(*shape, dtype=dtype), tensor_model_parallel=True)

        self.in_proj = column_linear(config, groups, spec.projected_size)
        self.conv_weight, self.conv_bias = split(channels, spec.conv_width), split(channels)
        self.A_log = split(self.heads, dtype=torch.float32)  # as engines keep it: rounding would change every decay
        self.dt_bias, self.D, self.norm_weight = split(self.heads), split(self.heads), split(values)
        self.out_proj = row_linear(config, groups, spec.mixed_size)

    @staticmethod
    def check_kernels(spec: blocks.Mamba2, _: blocks.Architecture, tp: int, check: KernelCheck) -> None:
        shape = spec.groups // tp, spec.heads // tp, spec.state_size, spec.head_dim, spec.conv_width
        check_mamba_backend(check.backend, *shape, check.dtype, check.device, check.cp_size)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        """hidden is [T, 1, H], or its share of T under sequence parallelism."""
        projected = self.in_proj(hidden)[0].squeeze(1)
        return self.out_proj(run_core(self.config, partial(self._mix, pack=pack), projected).unsqueeze(1))[0]

    def _mix(self, projected: Tensor, pack: Pack) -> Tensor:
        backend, by_group = self.config.gdn_backend, (self.groups, -1)
        gate, x, dt = projected.split(self.input_sizes, -1)
        v, k, q = causal_conv1d(x, self.conv_weight, pack.layout, backend, self.conv_bias).split(self.conv_sizes, -1)
        q, k, v = q.unflatten(1, by_group), k.unflatten(1, by_group), v.unflatten(1, (self.heads, -1))
        out = selective_scan(q, k, v, dt, self.A_log, self.dt_bias, self.D, pack.layout, backend)
        gate, eps = gate.unflatten(1, by_group), self.config.layernorm_epsilon
        return gated_group_norm(out.view(gate.shape), gate, self.norm_weight, eps, backend).flatten(1)
