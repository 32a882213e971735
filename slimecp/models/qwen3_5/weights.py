"""A Qwen3.5 layer's weight entries, by function."""

from collections.abc import Callable
from dataclasses import replace

from slimecp.blocks import Architecture, GdnShape
from slimecp.blocks.gated_delta_net import Parts
from slimecp.blocks.table import Entry

__all__ = ["Parts", "layer_entries"]


def layer_entries(
    shape: Architecture, layer: int, prefix: str, input_parts: Callable[[GdnShape, int, str], Parts] | None = None
) -> list[Entry]:
    """`input_parts` says how the GDN input projection is stored, if not as the family stores it."""
    first, *others = shape.stack[layer].entries(prefix)
    if input_parts and shape.gdn and shape.layer_types[layer] == "linear_attention":
        first = replace(first, parts=input_parts(shape.gdn, shape.hidden_size, f"{prefix}linear_attn."))
    return [first, *others]
