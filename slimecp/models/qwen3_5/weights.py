"""The weight table of a Qwen3.5 layer."""

from collections.abc import Callable

from slimecp.config.architecture import Architecture, GdnShape, MoeShape
from slimecp.models.llama.weights import attention_entries, mlp_entries, same_name
from slimecp.weights.table import Entry, HfTensor, Rows, Split

Parts = tuple[tuple[Rows, ...], ...]


def _input_parts(gdn: GdnShape, hidden_size: int, prefix: str) -> Parts:
    """q, k, v, z, b and a, the order in which the layer splits its one input projection."""
    qkv = HfTensor(f"{prefix}in_proj_qkv.weight", (sum(_qkv_sizes(gdn)), hidden_size))
    sizes = {"z": gdn.value_heads * gdn.value_dim, "b": gdn.value_heads, "a": gdn.value_heads}
    others = (HfTensor(f"{prefix}in_proj_{name}.weight", (size, hidden_size)) for name, size in sizes.items())
    return *_qkv_parts(gdn, qkv), *((tensor.rows(),) for tensor in others)


def layer_entries(
    shape: Architecture, layer: int, prefix: str, input_parts: Callable[[GdnShape, int, str], Parts] = _input_parts
) -> list[Entry]:
    if shape.layer_types[layer] == "linear_attention":
        assert shape.gdn is not None
        inputs = input_parts(shape.gdn, shape.hidden_size, f"{prefix}linear_attn.")
        mixer = _gdn_entries(shape.gdn, shape.hidden_size, prefix, inputs)
    else:
        mixer = attention_entries(shape, prefix)
    if shape.moe:
        return mixer + _moe_entries(shape, shape.moe, f"{prefix}mlp.")
    assert shape.ffn_size is not None
    return mixer + mlp_entries(shape, shape.ffn_size, f"{prefix}mlp.", "mlp.")


def _qkv_sizes(gdn: GdnShape) -> tuple[int, int, int]:
    return gdn.key_heads * gdn.key_dim, gdn.key_heads * gdn.key_dim, gdn.value_heads * gdn.value_dim


def _qkv_parts(gdn: GdnShape, tensor: HfTensor) -> Parts:
    q, k, v = _qkv_sizes(gdn)
    return (tensor.rows(0, q),), (tensor.rows(q, k),), (tensor.rows(q + k, v),)


def _gdn_entries(gdn: GdnShape, hidden_size: int, prefix: str, inputs: Parts) -> list[Entry]:
    conv = HfTensor(f"{prefix}linear_attn.conv1d.weight", (sum(_qkv_sizes(gdn)), 1, gdn.conv_width))
    return [
        Entry("linear_attn.in_proj.weight", Split.ROWS, inputs),
        Entry("linear_attn.conv_weight", Split.ROWS, _qkv_parts(gdn, conv)),
        same_name(prefix, "linear_attn.A_log", Split.ROWS, gdn.value_heads, float32=True),
        same_name(prefix, "linear_attn.dt_bias", Split.ROWS, gdn.value_heads),
        Entry.stacking(
            "linear_attn.norm_weight",
            Split.NONE,
            HfTensor(f"{prefix}linear_attn.norm.weight", (gdn.value_dim,)),
            float32=True,
        ),
        same_name(prefix, "linear_attn.out_proj.weight", Split.COLUMNS, hidden_size, gdn.value_heads * gdn.value_dim),
    ]


def _moe_entries(shape: Architecture, moe: MoeShape, prefix: str) -> list[Entry]:
    def experts(parameter: str, projections: tuple[str, ...], *size: int) -> Entry:
        names = (
            f"{prefix}experts.{expert}.{name}_proj.weight" for expert in range(moe.experts) for name in projections
        )
        return Entry(f"mlp.experts.{parameter}", Split.EXPERTS, (tuple(HfTensor(name, size).rows() for name in names),))

    hidden = shape.hidden_size
    return [
        Entry.stacking("mlp.router.weight", Split.NONE, HfTensor(f"{prefix}gate.weight", (moe.experts, hidden))),
        experts("gate_up_proj", ("gate", "up"), moe.expert_size, hidden),
        experts("down_proj", ("down",), hidden, moe.expert_size),
        *mlp_entries(shape, moe.shared_expert_size, f"{prefix}shared_expert.", "mlp.shared_experts."),
        Entry.stacking(
            "mlp.shared_experts.gate_weight", Split.NONE, HfTensor(f"{prefix}shared_expert_gate.weight", (1, hidden))
        ),
    ]
