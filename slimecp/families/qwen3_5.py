"""Qwen3.5 and Qwen3-Next, which differ only on disk: Gated DeltaNet and gated attention, dense or with experts."""

from typing import Any

from slimecp.blocks import Architecture, FeedForward, GatedDeltaNet, GdnShape, Layer
from slimecp.families.fields import Fields

_GDN_KEYS = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


def qwen3_5(config: dict[str, Any]) -> Architecture:
    return _hybrid("qwen3_5", Fields(config), interleaved=False)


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
    return fields.architecture(family, stack, rotary_fraction=0.25, zero_centered_norm=True, mtp_layer=mtp_layer)
