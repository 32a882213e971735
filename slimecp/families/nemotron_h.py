"""Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention without positions, an MLP, or experts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from slimecp.blocks import Architecture, Layer, Mamba2, Mlp, Moe, MoeShape, Spec, TensorNames
from slimecp.blocks.moe import MoeNames
from slimecp.families.deepseek_experts import sigmoid_router
from slimecp.families.fields import Fields

_DEFAULTS = {"head_dim": 128, "n_groups": 8, "conv_kernel": 4, "layer_norm_epsilon": 1e-5}
# transformers takes these for the keys on the right.
_ALIASES = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_MAMBA_KEYS = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
_SGLANG_WORDS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}
_WORDS = _SGLANG_WORDS | {"linear_attention": "M", "full_attention": "*"}
_NAMES = TensorNames(
    embedding="backbone.embeddings.weight",
    layer="backbone.layers.{}.",
    norms=("norm.weight",),
    final_norm="backbone.norm_f.weight",
)


def nemotron_h(config: dict[str, Any]) -> Architecture:
    text = _DEFAULTS | config | {key: config[alias] for alias, key in _ALIASES.items() if alias in config}
    fields = Fields(text | {"rms_norm_eps": text["layer_norm_epsilon"]})
    fields.require(use_bias=False, mamba_proj_bias=False, sliding_window=None, residual_in_fp32=False)
    fields.require(mamba_hidden_act="silu", mlp_hidden_act="relu2", tie_word_embeddings=False, use_conv_bias=True)
    pattern = _pattern(text)
    layers = {letter: Layer(_BLOCKS[letter](fields)) for letter in dict.fromkeys(pattern)}
    stack, problem = [layers[letter] for letter in pattern], _engine_problem(config, text, pattern)
    return fields.architecture("nemotron_h", stack, names=_NAMES, engine_problem=problem)


def _pattern(text: dict[str, Any]) -> str:
    if words := text.get("layers_block_type"):
        if unknown := [word for word in words if word not in _WORDS]:
            raise ValueError(f"layers_block_type has {unknown[0]!r}; choose from {', '.join(_WORDS)}")
        pattern = "".join(_WORDS[word] for word in words)
    else:
        pattern = text["hybrid_override_pattern"]
        if not (isinstance(pattern, str) and pattern and set(pattern) <= _BLOCKS.keys()):
            raise ValueError(f"hybrid_override_pattern {pattern!r} must be made of {', '.join(_BLOCKS)}")
    if (count := text.get("num_hidden_layers") or len(pattern)) != len(pattern):
        raise ValueError(f"num_hidden_layers is {count}, but {len(pattern)} layers are listed")
    return pattern


def _sizes(fields: Fields, *keys: str) -> list[int]:
    for key in keys:
        if type(fields.text[key]) is not int or fields.text[key] < 1:
            raise ValueError(f"{key} must be a positive whole number, not {fields.text[key]!r}")
    return [fields.text[key] for key in keys]


def _mamba(fields: Fields) -> Mamba2:
    """Steps have no floor, as in SGLang and the released code. transformers alone floors them at `time_step_min`."""
    heads, head_dim, groups, state_size, conv_width = _sizes(fields, *_MAMBA_KEYS)
    if heads % groups:
        raise ValueError(f"mamba_num_heads {heads} is not a multiple of n_groups {groups}")
    for key in "time_step_limit", "mamba_dt_limit":
        low, high = fields.text.get(key) or (0, None)
        if low or high not in (None, math.inf, "Infinity", {"__float__": "Infinity"}):  # as JSON has been made to say
            raise ValueError(f"{key}={fields.text[key]!r} is not supported: SGLang does not limit the step")
    return Mamba2(fields.hidden_size, heads, head_dim, groups, state_size, conv_width)


def _mlp(fields: Fields) -> Mlp:
    return Mlp(
        fields.hidden_size, _sizes(fields, "intermediate_size")[0], ("mixer.up_proj", "mixer.down_proj"), "relu2"
    )


def _experts(fields: Fields) -> Moe:
    fields.require(n_shared_experts=1)  # transformers and SGLang disagree on any other number
    keys = "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "moe_shared_expert_intermediate_size"
    shape, names = MoeShape(*_sizes(fields, *keys)), MoeNames("mixer", ("up_proj", "down_proj"), "shared_experts")
    moe = Moe(fields.hidden_size, shape, sigmoid_router(fields.text, shape), False, names, activation="relu2")
    if fields.text.get("moe_latent_size") is None:
        return moe
    return replace(moe, latent_size=_sizes(fields, "moe_latent_size")[0])


_BLOCKS: dict[str, Callable[[Fields], Spec]] = {
    "M": _mamba,
    "*": lambda fields: replace(fields.attention(), pairs=None, stored_as="mixer"),
    "-": _mlp,
    "E": _experts,
}


def _engine_problem(config: dict[str, Any], text: dict[str, Any], pattern: str) -> str | None:
    words = [*(config.get("layers_block_type") or ())]
    words += (config.get("mtp_layers_block_type") or ()) if config.get("num_nextn_predict_layers") else ()
    if not set(words) <= _SGLANG_WORDS.keys():
        return (
            "SGLang cannot read the kinds of layer as transformers 5 saves them: in config.json, delete "
            f'layers_block_type and mtp_layers_block_type, and add "hybrid_override_pattern": "{pattern}"'
        )
    # It reads the number of groups under both names, and has no default for one of them.
    if "M" in pattern and not config.get("n_groups") == config.get("mamba_n_groups", 8) == text["n_groups"]:
        return f"SGLang needs both n_groups and mamba_n_groups in config.json to be {text['n_groups']}"
    return None
