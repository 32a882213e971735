"""Chooses parameters by regular expressions on the names that slime's Megatron model gives them."""

import re
from collections.abc import Iterator, Sequence

from slimecp.blocks.architecture import Architecture
from slimecp.blocks.attention import Attention
from slimecp.blocks.mlp import Mlp
from slimecp.blocks.table import Entry, HfTensor, Split
from slimecp.errors import UsageError

type ParameterKey = tuple[int | None, str]  # an entry's layer and parameter

_RENAMED = {
    "decoder.final_norm.weight": "decoder.final_layernorm.weight",
    "self_attn.qkv_proj.weight": "self_attention.linear_qkv.weight",
    "self_attn.qkv_proj.bias": "self_attention.linear_qkv.bias",
    "self_attn.o_proj.weight": "self_attention.linear_proj.weight",
    "self_attn.q_norm.weight": "self_attention.q_layernorm.weight",
    "self_attn.k_norm.weight": "self_attention.k_layernorm.weight",
    "mlp.experts.gate_up_proj": "mlp.experts.linear_fc1.weight",
    "mlp.experts.down_proj": "mlp.experts.linear_fc2.weight",
}
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


def matching_parameters(model: Architecture, table: Sequence[Entry], patterns: Sequence[str]) -> set[ParameterKey]:
    """A pattern that finds none of Megatron's names is tried on the checkpoint's. Each must find something."""
    tensors = [(entry, tensor) for entry in table for tensor in entry.tensors]
    megatron_names = [(name, t.name) for entry, t in tensors for name in _megatron_names(model, entry, t)]
    matched: set[str] = set()
    for pattern in patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
        found = {tensor for name, tensor in megatron_names if search(name)}
        found = found or {tensor.name for _, tensor in tensors if search(tensor.name)}
        if not found:
            kinds = dict.fromkeys(re.sub(r"(?<=layers\.)\d+|(?<=weight)\d+", "N", name) for name, _ in megatron_names)
            raise UsageError(f"{pattern!r} matches no parameter of this model, which has {', '.join(kinds)}")
        matched |= found
    chosen = {(entry.layer, entry.parameter): tensor for entry, tensor in tensors if tensor.name in matched}
    for entry, tensor in tensors:
        if tensor.name not in matched and (other := chosen.get((entry.layer, entry.parameter))):
            raise UsageError(f"the patterns match {other.name} but not {tensor.name}, and those are one parameter here")
    return set(chosen)


def _megatron_names(model: Architecture, entry: Entry, tensor: HfTensor) -> Iterator[str]:
    name = _RENAMED.get(entry.parameter, entry.parameter)
    if entry.layer is None:
        yield name
        if model.tied_embeddings and tensor.name == model.names.embedding:
            yield "output_layer.weight"
        return
    layer = model.stack[entry.layer]
    # Transformer Engine keeps a norm inside the projection that follows it, if that is one of its own.
    if name == "input_layernorm.weight":
        fused = isinstance(layer.mixer, Attention)
        name = "self_attention.linear_qkv.layer_norm_weight" if fused else f"self_attention.{name}"
    elif name == "post_attention_layernorm.weight":
        name = "mlp.linear_fc1.layer_norm_weight" if isinstance(layer.feed_forward, Mlp) else "pre_mlp_layernorm.weight"
    elif name.startswith(f"{layer.mixer.module}."):  # slime wraps other mixers, which keep their own names
        name = "self_attention." + tensor.name.removeprefix(model.names.layer.format(entry.layer))
    elif entry.split is Split.EXPERTS and (expert := _EXPERT.search(tensor.name)):
        name += expert[1]
    yield f"decoder.layers.{entry.layer}.{name}"
