"""Llama, and the dense Qwen2 and Qwen3, which add projection biases and query and key norms."""

from typing import Any

from slimecp.blocks import Architecture, Layer
from slimecp.families.fields import Fields


def llama(config: dict[str, Any]) -> Architecture:
    return _dense("llama", Fields(config))


def qwen2(config: dict[str, Any]) -> Architecture:
    return _dense("qwen2", Fields(config), qkv_bias=True)


def qwen3(config: dict[str, Any]) -> Architecture:
    return _dense("qwen3", Fields(config), qk_norm=True)


def _dense(family: str, fields: Fields, **options: bool) -> Architecture:
    fields.require(num_experts=0)
    attention, mlp = fields.attention(**options), fields.mlp()
    return fields.architecture(family, [Layer(mixer, mlp) for mixer in fields.mixers({attention.kind: attention})])
