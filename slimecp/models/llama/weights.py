"""A plain decoder layer's weight entries, by function."""

from slimecp.blocks import Architecture, Attention, Mlp
from slimecp.blocks.table import Entry, same_name

__all__ = ["attention_entries", "layer_entries", "mlp_entries", "same_name"]


def layer_entries(shape: Architecture, layer: int, prefix: str) -> list[Entry]:
    return shape.stack[layer].entries(prefix)


def attention_entries(shape: Architecture, prefix: str) -> list[Entry]:
    return shape.only(Attention).entries(prefix)


def mlp_entries(shape: Architecture, size: int, prefix: str, module: str) -> list[Entry]:
    return Mlp(shape.hidden_size, size, ("gate_proj", "up_proj", "down_proj")).entries(prefix, module)
