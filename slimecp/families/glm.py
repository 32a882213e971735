"""Zhipu's GLM-4 and its successors with experts."""

from dataclasses import replace
from typing import Any

from slimecp.blocks import Architecture, Layer
from slimecp.families.deepseek_experts import with_deepseek_experts
from slimecp.families.fields import Fields


def glm4(config: dict[str, Any]) -> Architecture:
    """GLM-4-0414 and GLM-Z1."""
    fields = Fields({"rms_norm_eps": 1.5625e-7, "head_dim": 128} | config)
    attention = replace(fields.attention(qkv_bias=bool(config.get("attention_bias", True))), pairs="neighbours")
    mlp = replace(fields.mlp(), tensors=("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj"))
    stack = [Layer(attention, mlp, norms_outputs=True)] * config["num_hidden_layers"]
    return fields.architecture("glm4", stack, rotary_fraction=0.5)


def glm4_moe(config: dict[str, Any]) -> Architecture:
    """GLM-4.5 to 4.7."""
    fields = Fields({"rms_norm_eps": 1e-5} | config)
    attention = fields.attention(qkv_bias=bool(config.get("attention_bias")), qk_norm=bool(config.get("use_qk_norm")))
    return with_deepseek_experts("glm4_moe", fields, attention, rotary_fraction=0.5)
