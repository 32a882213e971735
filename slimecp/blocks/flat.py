"""Lets an `Architecture` also be made, or replaced, from its derived attributes: one shape for all layers."""

from typing import Any

from slimecp.blocks.attention import Attention
from slimecp.blocks.gated_delta_net import GatedDeltaNet
from slimecp.blocks.layer import Layer
from slimecp.blocks.mlp import Mlp
from slimecp.blocks.moe import Moe
from slimecp.blocks.spec import Mixer

_ATTENTION = ("heads", "kv_heads", "head_dim", "qk_norm", "qkv_bias", "attention_gate")
_SHAPES = ("ffn_size", "layer_types", *_ATTENTION, "gdn", "moe")
_POSITIONAL = (
    *("family", "model_type", "vocab_size", "hidden_size", "ffn_size", "layer_types", *_ATTENTION[:3], "norm_eps"),
    *("tied_embeddings", "max_positions", "rope", *_ATTENTION[3:], "zero_centered_norm", "gdn", "moe"),
)


def accepting_flat_shapes[Class: type](cls: Class) -> Class:
    from_layers = cls.__init__  # type: ignore[misc]

    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        values = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
        shapes = {name: values.pop(name) for name in _SHAPES if name in values}
        from_layers(self, **{"stack": ()} | values)
        if shapes or any(spec.hidden_size != self.hidden_size for spec in self.specs):
            blocks = _blocks(self, {name: getattr(self, name) for name in _SHAPES} | shapes)
            vars(self).clear()  # of what was derived from the old layers
            from_layers(self, **values | blocks)

    cls.__init__ = initialize  # type: ignore[misc]
    return cls


def _blocks(model: Any, shapes: dict[str, Any]) -> dict[str, Any]:
    hidden = model.hidden_size
    mixers: dict[str, Mixer] = {Attention.kind: Attention(hidden, *(shapes[name] for name in _ATTENTION))}
    if shapes["gdn"]:
        mixers[GatedDeltaNet.kind] = GatedDeltaNet(hidden, shapes["gdn"], interleaved=model.family == "qwen3_next")
    feed_forward = Moe(hidden, shapes["moe"]) if shapes["moe"] else Mlp(hidden, shapes["ffn_size"])
    stack = tuple(Layer(mixers[kind], feed_forward) for kind in shapes["layer_types"])
    return {"stack": stack, "described": tuple(mixers.values())}
