"""Model families. Each is one function from a `config.json` to an `Architecture`, and one line here."""

from collections.abc import Callable
from typing import Any

from slimecp.blocks import Architecture
from slimecp.families.deepseek_v3 import deepseek_v3, glm4_moe_lite
from slimecp.families.glm import glm4, glm4_moe
from slimecp.families.kimi_linear import kimi_linear
from slimecp.families.llama import llama, qwen2, qwen3
from slimecp.families.mimo import mimo
from slimecp.families.minimax_m2 import minimax_m2
from slimecp.families.nemotron_h import nemotron_h
from slimecp.families.qwen3_5 import qwen3_5, qwen3_next
from slimecp.families.qwen3_moe import qwen3_moe
from slimecp.families.retnet import retnet

# By `model_type`. A family bears its function's name.
READERS: dict[str, Callable[[dict[str, Any]], Architecture]] = {
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "qwen3_5_moe_text": qwen3_5,
    "qwen3_next": qwen3_next,
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "retnet": retnet,
    "nemotron_h": nemotron_h,
    "deepseek_v3": deepseek_v3,
    "kimi_k2": deepseek_v3,
    "kimi_linear": kimi_linear,
    "mimo": mimo,
    "minimax_m2": minimax_m2,
    "glm4": glm4,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
}
# Families that people ask for, with what they would need.
REFUSED = {
    **dict.fromkeys(("deepseek_v32", "deepseek_v4", "glm_moe_dsa"), "sparse attention"),
    **dict.fromkeys(
        ("glm5_next", "glm5_next_text", "qwen4_exp", "qwen4_exp_text"), "sparse attention and several residual streams"
    ),
    "gpt_oss": "attention windows and sinks",
}
