"""DeepSeek-V3 and the families of its build: latent attention, and experts behind a sigmoid router."""

from dataclasses import replace
from typing import Any, Literal

from slimecp.blocks import Architecture, LatentAttention
from slimecp.families.deepseek_experts import with_deepseek_experts
from slimecp.families.fields import Fields

_SIZES = ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_READ_BY_SGLANG = ("first_k_dense_replace", "topk_method")  # transformers does not write them all


def deepseek_v3(config: dict[str, Any]) -> Architecture:
    """Also R1, Moonlight, and Kimi K2 under a `model_type` of its own."""
    return _with_latent_attention("deepseek_v3", config, (*_READ_BY_SGLANG, "moe_layer_freq", "scoring_func"))


def glm4_moe_lite(config: dict[str, Any]) -> Architecture:
    """GLM-4.7-Flash."""
    return _with_latent_attention("glm4_moe_lite", {"rms_norm_eps": 1e-5} | config, _READ_BY_SGLANG[:1])


def latent_attention(fields: Fields, rotates: bool = True) -> LatentAttention:
    text = fields.text
    if text.get("index_topk"):
        raise ValueError("index_topk is not supported: slimecp has no sparse attention")
    heads, latent_rank, own, shared, value = (text[key] for key in _SIZES)
    fields.require(attention_bias=False, num_key_value_heads=heads)
    if rotates and (shared < 2 or shared % 2):
        raise ValueError(f"qk_rope_head_dim must be a positive even number, not {shared}")
    pairs: Literal["neighbours", "halves"] = "neighbours" if text.get("rope_interleave", True) else "halves"
    query_rank = text["q_lora_rank"] or None
    return LatentAttention(
        fields.hidden_size, heads, query_rank, latent_rank, own, shared, value, pairs if rotates else None
    )


def _with_latent_attention(family: str, config: dict[str, Any], engine_keys: tuple[str, ...]) -> Architecture:
    fields = Fields(config)
    model = with_deepseek_experts(family, fields, latent_attention(fields))
    if model.rope["partial_rotary_factor"] != 1:
        raise ValueError("partial_rotary_factor must be 1, since qk_rope_head_dim says what is rotated")
    if model.rope["rope_type"] not in ("default", "yarn"):  # SGLang would take any other for YaRN
        raise ValueError(f"rope_type {model.rope['rope_type']!r} is not supported with latent attention, only yarn")
    if missing := [key for key in engine_keys if key not in config]:
        return replace(model, engine_problem=f"SGLang needs {', '.join(missing)} in config.json, as released ones have")
    return model
