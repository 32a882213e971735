"""What all layers share: their configuration, what they know of a micro-batch, norms and projections."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from slimecp.blocks import Architecture
from slimecp.blocks.recomputation import Run
from slimecp.models.linear import ColumnLinear, RowLinear, WholeLinear
from slimecp.ops import KernelCheck, SequenceLayout, add_rms_norm, rms_norm


@dataclass
class MegatronConfig(TransformerConfig):
    architecture: Architecture = field(kw_only=True)
    gdn_backend: str = "auto"
    layer_type: type | None = None  # where Megatron's HybridModel looks for a custom layer class


@dataclass
class Pack(PackedSeqParams):
    """Rides through Megatron's stack in the place of its own packing metadata."""

    layout: SequenceLayout = field(kw_only=True)
    runs: tuple[Run, ...] = ()  # how backward recomputes this stage; by default, as the flags say and keeping nothing
    # Given an expert block and the experts that its router would choose, [T, k], returns those to use.
    choose_experts: Callable[[nn.Module, Tensor], Tensor] | None = None
    carries_embeddings: bool = False  # each stage then sends them on, after the rows of its hidden states
    embeddings: Tensor = field(init=False, repr=False)  # and the last stage leaves them here, detached


def new_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    """Left uninitialised: every parameter is loaded from a checkpoint."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device=torch.cuda.current_device()))


def marked(parameter: nn.Parameter, **attributes: object) -> nn.Parameter:
    """Megatron reads how to reduce a gradient, and whether to count it in the norm, from such attributes."""
    for name, value in attributes.items():
        setattr(parameter, name, value)
    return parameter


def column_linear(
    config: MegatronConfig,
    groups: ProcessGroupCollection,
    outputs: int,
    bias: bool = False,
    result: str = "mixer_in",
    inputs: int | None = None,
) -> ColumnLinear:
    return ColumnLinear(
        inputs or config.hidden_size,
        outputs,
        result,
        config=config,
        init_method=config.init_method,
        bias=bias,
        tp_group=groups.tp,
    )


def row_linear(
    config: MegatronConfig, groups: ProcessGroupCollection, inputs: int, result: str = "mixer_out"
) -> RowLinear:
    return RowLinear(
        inputs, config.hidden_size, result, config=config, init_method=config.init_method, tp_group=groups.tp
    )


def whole_linear(config: MegatronConfig, outputs: int, result: str, inputs: int | None = None) -> WholeLinear:
    """Without sequence parallelism, the gradient that reaches it must be that of all TP ranks."""
    weight = new_parameter(outputs, inputs or config.hidden_size, dtype=config.params_dtype)
    return WholeLinear(marked(weight, is_summed_in_place=config.sequence_parallel), result)


def run_core(config: MegatronConfig, core: Callable[..., Tensor], *projected: Tensor) -> Tensor:
    """Runs the part of a mixer between its projections, which is what selective recomputation drops."""
    if config.recompute_granularity == "selective" and torch.is_grad_enabled():
        return tensor_parallel.checkpoint(core, False, *projected)
    return core(*projected)


class RMSNorm(nn.Module):
    """Megatron's own norm needs Transformer Engine for zero-centred weights and for sequence parallelism."""

    def __init__(self, config: MegatronConfig, hidden_size: int, eps: float, per_head: bool = False) -> None:
        super().__init__()
        self.options = eps, config.layernorm_zero_centered_gamma, config.gdn_backend
        # A rank that sees only some heads or some tokens has only a part of the gradient.
        self.weight = marked(
            new_parameter(hidden_size, dtype=config.params_dtype),
            sum_gradients_across_tp_domain=per_head or config.sequence_parallel,
        )

    @staticmethod
    def check_kernels(shape: Architecture, check: KernelCheck) -> None:
        x, update = (check.normal(check.rows, shape.hidden_size) for _ in range(2))
        weight, centred = check.normal(shape.hidden_size), shape.zero_centered_norm
        check.compare("norm", partial(rms_norm, eps=1e-6, zero_centered=centred), x=x, weight=weight)
        summing = partial(add_rms_norm, eps=1e-6, zero_centered=centred)
        check.compare("sum and norm", summing, x=x, update=update, weight=weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, *self.options)

    def of_sum(self, hidden: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """The residual stream with a block's output added, and its norm."""
        return add_rms_norm(hidden, update, self.weight, *self.options)
