"""The feed-forward block, with its width split over TP."""

import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from slimecp import blocks
from slimecp.models.common import MegatronConfig, Pack, column_linear, row_linear
from slimecp.ops import KernelCheck, squared_relu, swiglu

# The activations that have a kernel, which can also scale each row, and their names in messages.
FUSED = {"silu": (swiglu, "SwiGLU"), "relu2": (squared_relu, "squared ReLU")}


class Mlp(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.Mlp) -> None:
        super().__init__()
        self.activation, self.backend = spec.activation, config.gdn_backend
        self.linear_fc1 = column_linear(config, groups, spec.projected_size, result="mlp_in")
        self.linear_fc2 = row_linear(config, groups, spec.size, result="mlp_out")

    @staticmethod
    def check_kernels(spec: blocks.Mlp, _: blocks.Architecture, tp: int, check: KernelCheck) -> None:
        if spec.activation in FUSED:
            activate, name = FUSED[spec.activation]
            check.compare(name, activate, projected=check.normal(check.rows, spec.projected_size // tp))

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        # Unnamed, so that a pass without gradients frees the first product before it makes the second.
        return self.linear_fc2(self._activated(self.linear_fc1(hidden)[0]))[0]

    def _activated(self, projected: Tensor) -> Tensor:
        if self.activation in FUSED:
            return FUSED[self.activation][0](projected, backend=self.backend)
        # Like the fused SwiGLU, it keeps only its input.
        return checkpoint(self._gate, projected, use_reentrant=False, preserve_rng_state=False)

    def _gate(self, projected: Tensor) -> Tensor:
        activated, linear = projected.chunk(2, -1)
        return getattr(F, self.activation)(activated) * linear
