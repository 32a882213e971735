"""RetNet's retention mixer, with heads split over TP and tokens over CP."""

from functools import partial

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import MegatronConfig, Pack, column_linear, row_linear, run_core
from slimecp.ops import (
    KernelCheck,
    SequenceLayout,
    causal_retention,
    check_retention_backend,
    gated_rms_norm,
    rotate_pairs,
)


class Retention(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.Retention) -> None:
        super().__init__()
        self.config, self.spec, self.heads = config, spec, spec.heads // groups.tp.size()
        self.input_sizes = [size // groups.tp.size() for size in spec.input_sizes.values()]
        self.in_proj = column_linear(config, groups, spec.projected_size)
        self.out_proj = row_linear(config, groups, spec.mixed_size)
        # In float32 whatever the model's dtype: bfloat16 would round the slow decays to none.
        constant = partial(torch.tensor, dtype=torch.float32, device=self.in_proj.weight.device)
        self.log_decay = constant(spec.log_decays[groups.tp.rank() * self.heads :][: self.heads])
        self.frequencies = constant(spec.frequencies)
        self.no_gain = constant([1.0] * spec.value_dim)  # the heads' norm has no weight

    @staticmethod
    def check_kernels(spec: blocks.Retention, _: blocks.Architecture, tp: int, check: KernelCheck) -> None:
        heads = (spec.heads // tp, spec.key_dim, spec.value_dim)
        check_retention_backend(check.backend, *heads, check.dtype, check.device, check.cp_size)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        """hidden is [T, 1, H], or its share of T under sequence parallelism."""
        projected = self.in_proj(hidden)[0].squeeze(1)
        return self.out_proj(run_core(self.config, partial(self._mix, layout=pack.layout), projected).unsqueeze(1))[0]

    def _mix(self, projected: Tensor, layout: SequenceLayout) -> Tensor:
        backend = self.config.gdn_backend
        q, k, v, gate = (part.unflatten(-1, (self.heads, -1)) for part in projected.split(self.input_sizes, -1))
        cos, sin, query_scale, key_scale = layout.cached(self.spec, partial(self._factors, layout))
        q, k = rotate_pairs(q, cos, sin, query_scale, backend), rotate_pairs(k, cos, sin, key_scale, backend)
        output = causal_retention(q, k, v, self.log_decay, layout, backend)
        return gated_rms_norm(output, gate, self.no_gain, self.config.layernorm_epsilon, backend).flatten(1)

    def _factors(self, layout: SequenceLayout) -> tuple[Tensor, ...]:
        """The rotation, and the scales of queries and keys. All layers share them."""
        positions = layout.positions(self.log_decay.device)[:, None]
        angles = positions * self.frequencies
        # The norm would cancel this factor, but for its epsilon.
        summed_decay = torch.expm1((positions + 1) * self.log_decay) / torch.expm1(self.log_decay)
        return angles.cos(), angles.sin(), summed_decay.rsqrt(), angles.new_full((1, 1), self.spec.key_dim**-0.5)
