"""A model's shapes, read from its Hugging Face `config.json` without importing transformers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slimecp.errors import UsageError

FAMILIES = {
    "qwen3_5": "qwen3_5",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5",
    "qwen3_next": "qwen3_next",
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
}
_HYBRID_FAMILIES = ("qwen3_5", "qwen3_next")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class GdnShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


@dataclass(frozen=True)
class MoeShape:
    experts: int
    top_k: int
    expert_size: int
    shared_expert_size: int
    normalize_top_k: bool


@dataclass(frozen=True)
class Architecture:
    family: str
    model_type: str
    vocab_size: int
    hidden_size: int
    ffn_size: int | None  # None when every layer is a mixture of experts
    layer_types: tuple[str, ...]  # "linear_attention" or "full_attention"
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_embeddings: bool
    max_positions: int
    rope: dict[str, Any]  # transformers' `rope_parameters`, with `rope_type`, `rope_theta` and `partial_rotary_factor`
    qk_norm: bool
    qkv_bias: bool
    attention_gate: bool
    zero_centered_norm: bool
    gdn: GdnShape | None
    moe: MoeShape | None

    @property
    def layers(self) -> int:
        return len(self.layer_types)


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} must hold a JSON object")
    try:
        return _architecture(config)
    except KeyError as error:
        raise UsageError(f"{path} lacks the key {error}") from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from None


def _architecture(config: dict[str, Any]) -> Architecture:
    model_type = config["model_type"]
    if model_type not in FAMILIES:
        raise ValueError(f"model_type {model_type!r} is not supported; choose from {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    text = config.get("text_config") or config
    _refuse_unsupported_options(config, text)
    hybrid = family in _HYBRID_FAMILIES
    moe = _moe_shape(text) if text.get("num_experts") else None
    heads = text["num_attention_heads"]
    return Architecture(
        family=family,
        model_type=model_type,
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        ffn_size=None if moe else text["intermediate_size"],
        layer_types=_layer_types(text, hybrid),
        heads=heads,
        kv_heads=text.get("num_key_value_heads") or heads,
        head_dim=text.get("head_dim") or text["hidden_size"] // heads,
        norm_eps=text.get("rms_norm_eps", 1e-6),
        tied_embeddings=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))),
        max_positions=text.get("max_position_embeddings", 32768),
        rope=_rope(text, default_fraction=0.25 if hybrid else 1.0),
        qk_norm=hybrid or family == "qwen3",
        qkv_bias=family == "qwen2",
        attention_gate=hybrid,
        zero_centered_norm=hybrid,
        gdn=_gdn_shape(text) if hybrid else None,
        moe=moe,
    )


def _refuse_unsupported_options(config: dict[str, Any], text: dict[str, Any]) -> None:
    if config.get("quantization_config") or text.get("quantization_config"):
        raise ValueError("the checkpoint is quantised (quantization_config); training needs bf16 or fp32 weights")
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "mlp_only_layers"):
        if text.get(key):
            raise ValueError(f"{key}={text[key]} is not supported")
    for key, supported in (("hidden_act", "silu"), ("decoder_sparse_step", 1), ("attn_output_gate", True)):
        if text.get(key, supported) != supported:
            raise ValueError(f"{key}={text[key]!r} is not supported, only {supported!r}")


def _layer_types(text: dict[str, Any], hybrid: bool) -> tuple[str, ...]:
    count = text["num_hidden_layers"]
    interval = text.get("full_attention_interval", 4) if hybrid else 1
    types = text.get("layer_types") or [
        "linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(count)
    ]
    if len(types) != count:
        raise ValueError(f"layer_types has {len(types)} entries but num_hidden_layers is {count}")
    if unknown := set(types) - {"linear_attention", "full_attention"}:
        raise ValueError(f"layer type {unknown.pop()!r} is not supported")
    return tuple(types)


def _rope(text: dict[str, Any], default_fraction: float) -> dict[str, Any]:
    # Files written before transformers 5 keep these keys at the top level and under `rope_scaling`.
    rope = dict(text.get("rope_scaling") or text.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", text.get("rope_theta", 10000.0))
    rope.setdefault("partial_rotary_factor", text.get("partial_rotary_factor", default_fraction))
    if rope["rope_type"] not in _ROPE_TYPES:
        raise ValueError(f"rope_type {rope['rope_type']!r} is not supported; choose from {', '.join(_ROPE_TYPES)}")
    return rope


def _gdn_shape(text: dict[str, Any]) -> GdnShape:
    return GdnShape(
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        conv_width=text["linear_conv_kernel_dim"],
    )


def _moe_shape(text: dict[str, Any]) -> MoeShape:
    return MoeShape(
        experts=text["num_experts"],
        top_k=text["num_experts_per_tok"],
        expert_size=text["moe_intermediate_size"],
        shared_expert_size=text["shared_expert_intermediate_size"],
        normalize_top_k=text.get("norm_topk_prob", True),
    )
