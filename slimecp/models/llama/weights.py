"""The weight table of a plain decoder layer. Other families reuse its attention and feed-forward entries."""

from slimecp.config.architecture import Architecture
from slimecp.weights.table import Entry, HfTensor, Split


def layer_entries(shape: Architecture, layer: int, prefix: str) -> list[Entry]:
    assert shape.ffn_size is not None
    return attention_entries(shape, prefix) + mlp_entries(shape, shape.ffn_size, f"{prefix}mlp.", "mlp.")


def same_name(prefix: str, name: str, split: Split, *shape: int, float32: bool = False) -> Entry:
    """A parameter that is one tensor, under the same name."""
    return Entry.stacking(name, split, HfTensor(prefix + name, shape), float32=float32)


def attention_entries(shape: Architecture, prefix: str) -> list[Entry]:
    query_size, kv_size = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    rows = {"q": query_size * (2 if shape.attention_gate else 1), "k": kv_size, "v": kv_size}

    def fused(kind: str, *columns: int) -> Entry:
        tensors = (HfTensor(f"{prefix}self_attn.{name}_proj.{kind}", (size, *columns)) for name, size in rows.items())
        return Entry.stacking(f"self_attn.qkv_proj.{kind}", Split.ROWS, *tensors)

    entries = [
        fused("weight", shape.hidden_size),
        same_name(prefix, "self_attn.o_proj.weight", Split.COLUMNS, shape.hidden_size, query_size),
    ]
    if shape.qkv_bias:
        entries.append(fused("bias"))
    if shape.qk_norm:
        entries += [same_name(prefix, f"self_attn.{name}_norm.weight", Split.NONE, shape.head_dim) for name in "qk"]
    return entries


def mlp_entries(shape: Architecture, size: int, prefix: str, module: str) -> list[Entry]:
    gate, up = (HfTensor(f"{prefix}{name}_proj.weight", (size, shape.hidden_size)) for name in ("gate", "up"))
    down = HfTensor(f"{prefix}down_proj.weight", (shape.hidden_size, size))
    return [
        Entry.stacking(f"{module}linear_fc1.weight", Split.ROWS, gate, up),
        Entry.stacking(f"{module}linear_fc2.weight", Split.COLUMNS, down),
    ]
