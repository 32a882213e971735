"""Zhipu's GLM-4 and its successors with experts."""

from typing import Any

from slimecp.blocks import Architecture
from slimecp.families.deepseek_experts import with_deepseek_experts
from slimecp.families.fields import Fields


def glm4_moe(config: dict[str, Any]) -> Architecture:
    """GLM-4.5 to 4.7."""
    fields = Fields({"rms_norm_eps": 1e-5} | config)
    attention = fields.attention(qkv_bias=bool(config.get("attention_bias")), qk_norm=bool(config.get("use_qk_norm")))
    return with_deepseek_experts("glm4_moe", fields, attention, rotary_fraction=0.5)
