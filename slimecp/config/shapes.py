"""Compares Megatron's model-shape flags with the checkpoint's architecture."""

import math
import re
from collections.abc import Iterator
from typing import Any

from slimecp.config.architecture import Architecture
from slimecp.config.job import FLAGS


def shape_values(model: Architecture) -> dict[str, Any]:
    """The value that each shape flag has for this model."""
    moe = model.moe
    return {
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.ffn_size,
        "num_attention_heads": model.heads,
        "group_query_attention": True,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "vocab_size": model.vocab_size,
        "disable_bias_linear": True,
        "add_qkv_bias": model.qkv_bias,
        "swiglu": True,
        "qk_layernorm": model.qk_norm,
        "normalization": "RMSNorm",
        "norm_epsilon": model.norm_eps,
        "apply_layernorm_1p": model.zero_centered_norm,
        "position_embedding_type": "rope",
        "use_rotary_position_embeddings": True,
        "rotary_percent": model.rope["partial_rotary_factor"],
        "rotary_base": model.rope["rope_theta"],
        "use_rope_scaling": model.rope["rope_type"] != "default",
        "attention_output_gate": model.attention_gate,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "num_experts": moe and moe.experts,
        "moe_router_topk": moe and moe.top_k,
        "moe_ffn_hidden_size": moe and moe.expert_size,
        "moe_shared_expert_intermediate_size": moe and moe.shared_expert_size,
        "moe_shared_expert_gate": moe is not None,
        "moe_router_score_function": "softmax",
        "moe_layer_freq": "1",
    }


def shape_problems(given: dict[str, Any], model: Architecture) -> Iterator[str]:
    for key, actual in shape_values(model).items():
        if key not in given or _agrees(key, given[key], actual, model):
            continue
        if isinstance(actual, bool) or actual is None:
            yield f"{FLAGS[key].name} does not apply to the model that config.json describes"
        elif key == "moe_layer_freq":
            yield f"--moe-layer-freq {given[key]} differs from config.json: all {model.layers} layers are alike"
        else:
            yield f"{FLAGS[key].name} {given[key]} differs from config.json, which gives {actual}"


def _agrees(key: str, value: Any, actual: Any, model: Architecture) -> bool:
    if key == "ffn_hidden_size" and actual is None:
        return True  # Megatron wants the flag even when no layer has a dense MLP
    if key == "moe_layer_freq":
        spelt_out = "[" + ",".join("1" * model.layers) + "]"
        return re.sub(r"[\s()'\"]", "", value) in ("1", spelt_out, f"[1]*{model.layers}")
    if isinstance(value, float):
        return math.isclose(value, actual, rel_tol=1e-6)
    return bool(value == actual)
