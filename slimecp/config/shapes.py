"""Compares Megatron's model-shape flags with the checkpoint's architecture."""

import ast
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from slimecp.blocks import Architecture, Attention, Mamba2, Mlp, Moe
from slimecp.config.job import FLAGS

# What the blocks' flags are when no block gives them a value.
_WITHOUT_THE_BLOCK = {
    **dict.fromkeys(("ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels")),
    **dict.fromkeys(("num_experts", "moe_router_topk", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size")),
    **dict.fromkeys(("add_qkv_bias", "qk_layernorm", "attention_output_gate", "moe_shared_expert_gate"), False),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")),
    **dict.fromkeys(("multi_latent_attention", "rotary_interleaved"), False),
    **dict.fromkeys(("moe_router_pre_softmax", "moe_router_enable_expert_bias"), False),
    **dict.fromkeys(("moe_router_num_groups", "moe_router_group_topk"), 1),
    **dict.fromkeys(("mamba_num_heads", "mamba_head_dim", "mamba_num_groups", "mamba_state_dim", "moe_latent_size")),
    **dict.fromkeys(("is_hybrid_model", "squared_relu"), False),
    "moe_router_topk_scaling_factor": 1.0,
    "swiglu": True,
    "moe_router_score_function": "softmax",
}
_LETTERS: dict[type, str] = {Mamba2: "M", Attention: "*", Mlp: "-", Moe: "E"}  # in Megatron's patterns of layers
_OF_ATTENTION = (
    *("num_attention_heads", "num_query_groups", "kv_channels"),
    *("add_qkv_bias", "qk_layernorm", "attention_output_gate"),
)


def shape_values(model: Architecture) -> dict[str, Any]:
    """The value that each shape flag has for this model."""
    sparse = _sparse_layers(model)
    whole_model = {
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "group_query_attention": True,
        "vocab_size": model.vocab_size,
        "disable_bias_linear": True,
        "normalization": "RMSNorm",
        "norm_epsilon": model.norm_eps,
        "post_self_attn_layernorm": any(layer.output_norms for layer in model.stack),
        "post_mlp_layernorm": any(layer.output_norms for layer in model.stack),
        "apply_layernorm_1p": model.zero_centered_norm,
        "position_embedding_type": "rope",
        "use_rotary_position_embeddings": True,
        "rotary_percent": model.rope["partial_rotary_factor"],
        "rotary_base": model.rope["rope_theta"],
        "use_rope_scaling": model.rope["rope_type"] != "default",
        "rotary_scaling_factor": model.rope.get("factor") or 1.0,
        "mscale": model.rope.get("mscale", 1.0),
        "mscale_all_dim": model.rope.get("mscale_all_dim", 0.0),
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        **dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern"), _layer_pattern(model)),
        "moe_layer_freq": "1" if len(set(sparse)) == 1 else str(sparse).replace(" ", ""),
    }
    values = whole_model | _WITHOUT_THE_BLOCK | model.shape_flags()
    if unknown := values.keys() - FLAGS.keys():
        raise KeyError(f"a block's shape_flags() names what is not a flag: {', '.join(sorted(unknown))}")
    return values


def shape_problems(given: dict[str, Any], model: Architecture) -> Iterator[str]:
    for key, actual in shape_values(model).items():
        if key not in given or _agrees(key, given[key], actual, model):
            continue
        if isinstance(actual, bool) or actual is None:
            yield f"{FLAGS[key].name} does not apply to the model that config.json describes"
        elif key == "moe_layer_freq" and actual == "1":
            yield f"--moe-layer-freq {given[key]} differs from config.json: all {model.layers} layers are alike"
        else:
            yield f"{FLAGS[key].name} {given[key]} differs from config.json, which gives {actual}"


def _agrees(key: str, value: Any, actual: Any, model: Architecture) -> bool:
    if key == "ffn_hidden_size" and actual is None:
        return True  # Megatron wants the flag even when no layer has a dense MLP
    if key in _OF_ATTENTION and "num_attention_heads" not in model.shape_flags():
        return True  # and these, when a hybrid is cut off before its first attention
    if key in ("kv_channels", "add_qkv_bias") and model.shape_flags().get("multi_latent_attention"):
        return True  # Megatron's latent attention reads neither, and launchers give what they like
    if key in ("mscale", "mscale_all_dim") and model.rope["rope_type"] != "yarn":
        return True
    if key == "moe_layer_freq" and value == "1" and _layer_pattern(model):
        return True  # Megatron's default, which the pattern overrules
    if key == "moe_layer_freq":
        with suppress(SyntaxError, ValueError, TypeError, RecursionError):
            pattern = _evaluated(ast.parse(value.strip(" '\""), mode="eval").body, model.layers)
            if isinstance(pattern, int):  # Megatron's meaning: every so many layers, from the first
                pattern = [int(pattern > 0 and layer % pattern == 0) for layer in range(model.layers)]
            return pattern == (_sparse_layers(model) if model.find(Moe) else [1] * model.layers)
        return False
    if isinstance(value, float):
        return math.isclose(value, actual, rel_tol=1e-6)
    return bool(value == actual)


def _layer_pattern(model: Architecture) -> str | None:
    letters = [_LETTERS.get(type(layer.blocks[0]), "") for layer in model.stack if len(layer.blocks) == 1]
    return "".join(letters) if len(letters) == model.layers and all(letters) else None


def _sparse_layers(model: Architecture) -> list[int]:
    return [int(layer.find(Moe) is not None) for layer in model.stack]


def _evaluated(node: ast.expr, most: int) -> Any:
    """Of an expression such as `[0]*3+[1]*45`."""
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    left, right = _evaluated(node.left, most), _evaluated(node.right, most)
    if isinstance(node.op, ast.Add):
        return left + right
    if isinstance(node.op, ast.Mult) and math.prod(len(x) if isinstance(x, list) else x for x in (left, right)) <= most:
        return left * right
    raise ValueError("not a pattern of layers")
