"""Qwen3.5 and Qwen3-Next, which differ only on disk: Gated DeltaNet and gated attention, dense or with experts."""

import math
from dataclasses import replace
from typing import Any

from slimecp.blocks import Architecture, FeedForward, GatedDeltaNet, GdnShape, Layer, Tower
from slimecp.families.fields import Fields, refuse_others

_GDN_KEYS = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
_ROTARY_FRACTION = 0.25


def qwen3_5(config: dict[str, Any]) -> Architecture:
    model = _hybrid("qwen3_5", Fields(config), interleaved=False)
    return replace(model, vision=_tower(config, model.hidden_size)) if config.get("vision_config") else model


def qwen3_next(config: dict[str, Any]) -> Architecture:
    return _hybrid("qwen3_next", Fields(config), interleaved=True)


def _hybrid(family: str, fields: Fields, interleaved: bool) -> Architecture:
    text = fields.text
    fields.require(mlp_only_layers=[], decoder_sparse_step=1)
    feed_forward: FeedForward
    if text.get("num_experts"):
        feed_forward = fields.moe(text["shared_expert_intermediate_size"], normalized_by_default=True)
    else:
        feed_forward = fields.mlp()
    attention = fields.attention(qk_norm=True, gated=True)
    gdn = GatedDeltaNet(fields.hidden_size, GdnShape(*(text[f"linear_{key}"] for key in _GDN_KEYS)), interleaved)
    mixers = fields.mixers({attention.kind: attention, gdn.kind: gdn}, text.get("full_attention_interval", 4))
    stack = [Layer(mixer, feed_forward) for mixer in mixers]
    mtp_layer = Layer(attention, feed_forward)
    model = fields.architecture(family, stack, _ROTARY_FRACTION, zero_centered_norm=True, mtp_layer=mtp_layer)
    if model.rope["partial_rotary_factor"] != text.get("partial_rotary_factor", _ROTARY_FRACTION):
        problem = "SGLang's model does not read partial_rotary_factor in rope_parameters, so repeat it beside them"
        return replace(model, engine_problem=problem)
    return model


def _tower(config: dict[str, Any], hidden_size: int) -> Tower:
    """The defaults are transformers'. What is not supported stops only a job that has images."""
    vision, problem = config["vision_config"], None
    try:
        refuse_others(vision, hidden_act="gelu_pytorch_tanh", in_channels=3, deepstack_visual_indexes=[])
        refuse_others(vision, out_hidden_size=hidden_size)
    except ValueError as error:
        problem = str(error)
    return Tower(
        depth=vision.get("depth", 27),
        width=vision.get("hidden_size", 1152),
        mlp_size=vision.get("intermediate_size", 4304),
        heads=vision.get("num_heads", 16),
        patch_size=vision.get("patch_size", 16),
        merge_size=vision.get("spatial_merge_size", 2),
        frames=vision.get("temporal_patch_size", 2),
        table_side=math.isqrt(vision.get("num_position_embeddings", 2304)),
        rope_theta=(vision.get("rope_parameters") or {}).get("rope_theta", 10000.0),
        output_size=hidden_size,
        image_token=config.get("image_token_id", 248056),
        problem=problem,
    )
