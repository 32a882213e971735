"""A whole model: its layers, between an embedding and a head."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from slimecp.blocks.attention import Attention
from slimecp.blocks.flat import accepting_flat_shapes
from slimecp.blocks.gated_delta_net import GatedDeltaNet, GdnShape
from slimecp.blocks.layer import Layer
from slimecp.blocks.mlp import Mlp
from slimecp.blocks.moe import Moe, MoeShape
from slimecp.blocks.spec import Spec


@dataclass(frozen=True)
class TensorNames:
    """On disk, of the tensors that belong to no block. The two norms' are relative to their layer."""

    embedding: str = "model.embed_tokens.weight"
    layer: str = "model.layers.{}."
    mixer_norm: str = "input_layernorm.weight"
    feed_forward_norm: str = "post_attention_layernorm.weight"
    final_norm: str = "model.norm.weight"
    output: str = "lm_head.weight"


@accepting_flat_shapes
@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str
    model_type: str
    vocab_size: int
    hidden_size: int
    stack: tuple[Layer, ...]
    norm_eps: float
    tied_embeddings: bool
    max_positions: int
    rope: dict[str, Any]  # transformers' `rope_parameters`, with `rope_type`, `rope_theta` and `partial_rotary_factor`
    zero_centered_norm: bool = False
    names: TensorNames = TensorNames()
    described: tuple[Spec, ...] = ()  # blocks whose sizes config.json gives, even if no layer has one
    embedding_scale: float = 1.0
    initial_deviation: float = 0.02  # of an untrained model's matrices
    buffers: dict[str, tuple[float, ...]] = field(default_factory=dict)  # constants that its own code stores on disk
    engine_problem: str | None = None  # why it cannot generate

    @cached_property
    def specs(self) -> tuple[Spec, ...]:
        """Each distinct block, mixers first."""
        mixers, feed_forwards = [layer.mixer for layer in self.stack], [layer.feed_forward for layer in self.stack]
        return tuple(dict.fromkeys([*mixers, *feed_forwards, *self.described]))

    def find[Kind: Spec](self, kind: type[Kind]) -> Kind | None:
        return next((spec for spec in self.specs if isinstance(spec, kind)), None)

    def only[Kind: Spec](self, kind: type[Kind]) -> Kind:
        (spec,) = (spec for spec in self.specs if isinstance(spec, kind))
        return spec

    @cached_property
    def token_flops(self) -> int:
        """Of a forward pass, without the head."""
        return sum(layer.token_flops for layer in self.stack)

    @cached_property
    def pair_flops(self) -> int:
        return sum(layer.pair_flops for layer in self.stack)

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def layer_types(self) -> tuple[str, ...]:
        return tuple(layer.mixer.kind for layer in self.stack)

    @property
    def ffn_size(self) -> int | None:
        """None when every layer is a mixture of experts."""
        return mlp.size if (mlp := self.find(Mlp)) else None

    @property
    def gdn(self) -> GdnShape | None:
        return spec.shape if (spec := self.find(GatedDeltaNet)) else None

    @property
    def moe(self) -> MoeShape | None:
        return spec.shape if (spec := self.find(Moe)) else None

    @property
    def heads(self) -> int:
        return self._attention.heads

    @property
    def kv_heads(self) -> int:
        return self._attention.kv_heads

    @property
    def head_dim(self) -> int:
        return self._attention.head_dim

    @property
    def qk_norm(self) -> bool:
        return self._attention.qk_norm

    @property
    def qkv_bias(self) -> bool:
        return self._attention.qkv_bias

    @property
    def attention_gate(self) -> bool:
        return self._attention.gated

    @cached_property
    def _attention(self) -> Attention:
        heads = max((getattr(spec, "heads", 0) for spec in self.specs), default=0)  # which bound TP in any mixer
        return self.find(Attention) or Attention(self.hidden_size, heads, kv_heads=heads, head_dim=0)
