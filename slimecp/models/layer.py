"""One decoder layer of any family: a mixer and a feed-forward block, each behind a norm."""

from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from slimecp.models.common import ModelConfig, Pack, RMSNorm
from slimecp.models.llama.attention import Attention
from slimecp.models.qwen3_5.experts import moe_layer
from slimecp.models.qwen3_5.gdn import GatedDeltaNet


class DecoderLayer(MegatronModule):
    def __init__(self, config: ModelConfig, pg_collection: ProcessGroupCollection, layer_number: int, **_: Any) -> None:
        super().__init__(config)
        self.layer_number, self.tp_group = layer_number, pg_collection.tp  # counted from 1
        shape = config.architecture
        self.is_linear = shape.layer_types[layer_number - 1] == "linear_attention"
        self.input_layernorm = RMSNorm(config, shape.hidden_size, shape.norm_eps)
        if self.is_linear:
            self.linear_attn = GatedDeltaNet(config, pg_collection)
        else:
            self.self_attn = Attention(config, pg_collection)
        self.post_attention_layernorm = RMSNorm(config, shape.hidden_size, shape.norm_eps)
        mlp = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        if shape.moe:
            self.mlp = moe_layer(config, pg_collection, layer_number, mlp)
        else:
            self.mlp = MLP(config, mlp, ffn_hidden_size=shape.ffn_size, tp_group=pg_collection.tp)

    def forward(self, hidden: Tensor, *, packed_seq_params: Pack, **_: Any) -> Tensor:
        mixer = self.linear_attn if self.is_linear else self.self_attn
        hidden = hidden + mixer(self.input_layernorm(hidden), packed_seq_params)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))[0]
