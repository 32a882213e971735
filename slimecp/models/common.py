"""What all layers share: their configuration, what they know of a micro-batch, norms and projections."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.jit import jit_fuser
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from slimecp.config.architecture import Architecture
from slimecp.ops import SequenceLayout


@dataclass
class ModelConfig(TransformerConfig):
    architecture: Architecture = field(kw_only=True)
    gdn_backend: str = "auto"
    layer_type: type | None = None  # where Megatron's HybridModel looks for a custom layer class


@dataclass
class Pack(PackedSeqParams):
    """Rides through Megatron's stack in the place of its own packing metadata."""

    layout: SequenceLayout = field(kw_only=True)
    rotary: tuple[Tensor, Tensor] = field(kw_only=True)  # cosines and sines, [T, 1, rotary dim / 2]


def new_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    """Left uninitialised: every parameter is loaded from a checkpoint."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device=torch.cuda.current_device()))


def marked(parameter: nn.Parameter, **attributes: object) -> nn.Parameter:
    """Megatron reads how to reduce a gradient, and whether to count it in the norm, from such attributes."""
    for name, value in attributes.items():
        setattr(parameter, name, value)
    return parameter


def column_linear(
    config: ModelConfig, groups: ProcessGroupCollection, outputs: int, bias: bool = False
) -> tensor_parallel.ColumnParallelLinear:
    return tensor_parallel.ColumnParallelLinear(
        config.hidden_size, outputs, config=config, init_method=config.init_method, bias=bias, tp_group=groups.tp
    )


def row_linear(config: ModelConfig, groups: ProcessGroupCollection, inputs: int) -> tensor_parallel.RowParallelLinear:
    return tensor_parallel.RowParallelLinear(
        inputs,
        config.hidden_size,
        config=config,
        init_method=config.init_method,
        bias=False,
        input_is_parallel=True,
        skip_bias_add=True,
        tp_group=groups.tp,
    )


def run_core(config: ModelConfig, core: Callable[[Tensor], Tensor], projected: Tensor) -> Tensor:
    """Runs the part of a mixer between its projections, which is what selective recomputation drops."""
    if config.recompute_granularity == "selective" and torch.is_grad_enabled():
        return tensor_parallel.checkpoint(core, False, projected)
    return core(projected)


@jit_fuser
def _rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    scale = 1 + weight.float() if zero_centered else weight.float()
    return F.rms_norm(x.float(), weight.shape, scale, eps).to(x.dtype)


class RMSNorm(nn.Module):
    """Megatron's own norm needs Transformer Engine for zero-centred weights and for sequence parallelism."""

    def __init__(self, config: ModelConfig, hidden_size: int, eps: float, per_head: bool = False) -> None:
        super().__init__()
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma
        # A rank that sees only some heads or some tokens has only a part of the gradient.
        self.weight = marked(
            new_parameter(hidden_size, dtype=config.params_dtype),
            sum_gradients_across_tp_domain=per_head or config.sequence_parallel,
        )

    def forward(self, x: Tensor) -> Tensor:
        return _rms_norm(x, self.weight, self.eps, self.zero_centered)
