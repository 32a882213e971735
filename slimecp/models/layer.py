"""One decoder layer of any family: its blocks, each behind a norm."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.attention import Attention
from slimecp.models.common import MegatronConfig, Pack, RMSNorm
from slimecp.models.gated_delta_net import GatedDeltaNet
from slimecp.models.kimi_delta_attention import KimiDeltaAttention
from slimecp.models.latent_attention import LatentAttention
from slimecp.models.mamba import Mamba2
from slimecp.models.mlp import Mlp
from slimecp.models.moe import Moe
from slimecp.models.retention import Retention
from slimecp.ops.replay import is_unread, unread_result

# Each is made from (config, groups, spec), and called with (hidden, pack). One with kernels has `check_kernels`.
MODULES: dict[type[blocks.Spec], Callable[..., nn.Module]] = {
    blocks.Attention: Attention,
    blocks.GatedDeltaNet: GatedDeltaNet,
    blocks.KimiDeltaAttention: KimiDeltaAttention,
    blocks.Mamba2: Mamba2,
    blocks.Retention: Retention,
    blocks.LatentAttention: LatentAttention,
    blocks.Mlp: Mlp,
    blocks.Moe: Moe,
}


class DecoderLayer(MegatronModule):
    def __init__(
        self,
        config: MegatronConfig,
        pg_collection: ProcessGroupCollection,
        layer_number: int,
        spec: blocks.Layer | None = None,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.layer_number, self.tp_group = layer_number, pg_collection.tp  # counted from 1
        shape = config.architecture
        self.spec = spec = spec or shape.stack[layer_number - 1]
        for norm, block in zip(spec.norms, spec.blocks, strict=True):
            self.add_module(norm, RMSNorm(config, shape.hidden_size, shape.norm_eps))
            self.add_module(block.module, MODULES[type(block)](config, pg_collection, block))
        for norm in spec.output_norms:
            self.add_module(norm, RMSNorm(config, shape.hidden_size, shape.norm_eps))

    def forward(self, hidden: Tensor, *, packed_seq_params: Pack, **_: Any) -> Tensor:
        update: Any = None
        for norm, block, output_norm in zip_longest(self.spec.norms, self.spec.blocks, self.spec.output_norms):
            hidden, normed = getattr(self, norm).of_sum(hidden, update)
            del update  # or it would live through the next block
            update = getattr(self, block.module)(normed, packed_seq_params)
            del normed
            if output_norm:
                update = getattr(self, output_norm)(update)
        return _UnreadSum.apply(hidden, update) if is_unread(block.unread) else hidden + update


class _UnreadSum(torch.autograd.Function):
    """The end of a replay, of which backward needs only the graph."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, update: Tensor) -> Tensor:
        return unread_result(hidden, *hidden.shape)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        return d_out, d_out
