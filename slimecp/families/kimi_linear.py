"""Kimi Linear: KDA, latent attention without positions, and experts behind a sigmoid router."""

from typing import Any

from slimecp.blocks import Architecture, GdnShape, KimiDeltaAttention, Layer, Moe, MoeNames, MoeShape
from slimecp.families.deepseek_experts import UNTIED_ONLY, sigmoid_router, sparse_layers
from slimecp.families.deepseek_v3 import latent_attention
from slimecp.families.fields import Fields, refuse_others

_NAMES = MoeNames("block_sparse_moe", ("w1", "w3", "w2"), shared="shared_experts")
# The released names, which SGLang reads, for those that transformers writes.
_RELEASED = {
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
}
_KDA_SIZES = {"num_heads": "linear_num_heads", "head_dim": "linear_head_dim"}
_KDA_SIZES |= {"short_conv_kernel_size": "linear_conv_kernel_dim"}
_LAYER_LISTS = {"kda_layers": "linear_attention", "full_attn_layers": "full_attention"}
_OF_LATER_MODELS = ("attn_res_block_size", "routed_expert_hidden_size", "mla_use_output_gate", "activation_situ_beta")
_READ_BY_SGLANG = ("linear_attn_config", "first_k_dense_replace", *_RELEASED.values())
_SGLANG_EPS = 1e-5


def kimi_linear(config: dict[str, Any]) -> Architecture:
    linear = config.get("linear_attn_config") or {}
    text: dict[str, Any] = {"rms_norm_eps": _SGLANG_EPS, "q_lora_rank": None} | config
    text |= {ours: config[key] for ours, key in _RELEASED.items() if key in config}
    text |= {ours: linear[key] for key, ours in _KDA_SIZES.items() if key in linear}
    text["max_position_embeddings"] = config.get("model_max_length") or config.get("max_position_embeddings", 1 << 20)
    if linear or not config.get("layer_types"):
        text["layer_types"] = _layer_types(config)
    fields = Fields(text)
    fields.require(mla_use_nope=True, moe_layer_freq=1, moe_router_activation_func="sigmoid", rope_scaling=None)
    fields.require(**dict.fromkeys(_OF_LATER_MODELS), num_nextn_predict_layers=0)
    refuse_others(linear, gate_lower_bound=None)

    heads, dim, conv_width = (text[key] for key in _KDA_SIZES.values())
    kda = KimiDeltaAttention(fields.hidden_size, GdnShape(heads, heads, dim, dim, conv_width))
    mixers = fields.mixers({"linear_attention": kda, "full_attention": latent_attention(fields, rotates=False)})
    size, shared = text["moe_intermediate_size"], text.get("n_shared_experts") or 0
    shape = MoeShape(text["num_local_experts"], text["num_experts_per_tok"], size, shared * size)
    moe = Moe(fields.hidden_size, shape, sigmoid_router(text, shape), gates_shared=False, names=_NAMES)
    stack = [
        Layer(mixer, moe if sparse else fields.mlp()) for mixer, sparse in zip(mixers, sparse_layers(text), strict=True)
    ]
    return fields.architecture("kimi_linear", stack, engine_problem=_engine_problem(config))


def _layer_types(config: dict[str, Any]) -> list[str]:
    numbered = sorted((n, kind) for key, kind in _LAYER_LISTS.items() for n in config["linear_attn_config"][key])
    count, types = config["num_hidden_layers"], [kind for _, kind in numbered]
    if [number for number, _ in numbered] != list(range(1, count + 1)):
        raise ValueError(f"kda_layers and full_attn_layers must name each layer from 1 to {count} once")
    if (config.get("layer_types") or types) != types:
        raise ValueError("layer_types differs from linear_attn_config's kda_layers and full_attn_layers")
    return types


def _engine_problem(config: dict[str, Any]) -> str | None:
    if missing := [key for key in _READ_BY_SGLANG if key not in config]:
        return f"SGLang needs {', '.join(missing)} in config.json, as released ones have"
    if config.get("rms_norm_eps") != _SGLANG_EPS:
        return f"SGLang's KDA always norms with an epsilon of {_SGLANG_EPS}, so rms_norm_eps must say so"
    if config.get("q_lora_rank"):
        return "SGLang cannot load a q_lora_rank for this family"
    return UNTIED_ONLY if config.get("tie_word_embeddings") else None
