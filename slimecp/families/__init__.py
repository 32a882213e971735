"""Model families. Each is one function from a `config.json` to an `Architecture`, and one line here."""

from collections.abc import Callable
from typing import Any

from slimecp.blocks import Architecture
from slimecp.families.llama import llama, qwen2, qwen3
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
}
