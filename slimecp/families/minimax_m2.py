"""MiniMax-M2: attention whose norms span all heads, and experts behind a sigmoid router in every layer."""

from dataclasses import replace
from typing import Any

from slimecp.blocks import Architecture, Layer, Moe, MoeNames, MoeShape
from slimecp.families.deepseek_experts import UNTIED_ONLY, sigmoid_router
from slimecp.families.fields import Fields

_NAMES = MoeNames("block_sparse_moe", ("w1", "w3", "w2"))


def minimax_m2(config: dict[str, Any]) -> Architecture:
    fields = Fields({"rope_theta": 5e6} | config)
    fields.require(use_qk_norm=True, qk_norm_type="per_layer", use_routing_bias=True)
    fields.require(shared_intermediate_size=0, sliding_window=None, router_jitter_noise=0)
    if set(config.get("attn_type_list") or ()) - {1}:
        raise ValueError("attn_type_list may hold only 1, which is full attention")
    attention = replace(fields.attention(), spanning_norms=True)
    shape = MoeShape(config["num_local_experts"], config["num_experts_per_tok"], config["intermediate_size"], 0)
    router = sigmoid_router(config, shape, bias_name="e_score_correction_bias")
    layer = Layer(attention, Moe(fields.hidden_size, shape, router, names=_NAMES))
    rotary_dim = config.get("rotary_dim") or attention.head_dim
    model = fields.architecture("minimax_m2", [layer] * config["num_hidden_layers"], rotary_dim / attention.head_dim)
    if round(model.rope["partial_rotary_factor"] * attention.head_dim) != rotary_dim:
        return replace(model, engine_problem="SGLang reads rotary_dim, which must agree with partial_rotary_factor")
    return replace(model, engine_problem=UNTIED_ONLY) if model.tied_embeddings else model
