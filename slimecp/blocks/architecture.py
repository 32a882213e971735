"""A whole model: its layers, between an embedding and a head."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from slimecp.blocks.attention import Attention
from slimecp.blocks.gated_delta_net import GatedDeltaNet, GdnShape
from slimecp.blocks.layer import Layer
from slimecp.blocks.moe import Moe, MoeShape
from slimecp.blocks.spec import CacheBytes, Mixer, Serving, Spec


@dataclass(frozen=True)
class TensorNames:
    """On disk, of the tensors that belong to no block. The layers' norms' are relative to their layer."""

    embedding: str = "model.embed_tokens.weight"
    layer: str = "model.layers.{}."
    norms: tuple[str, ...] = ("input_layernorm.weight", "post_attention_layernorm.weight")  # by their blocks' places
    final_norm: str = "model.norm.weight"
    output: str = "lm_head.weight"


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
    embedding_scale: float = 1.0
    initial_deviation: float = 0.02  # of an untrained model's matrices
    buffers: dict[str, tuple[float, ...]] = field(default_factory=dict)  # constants that its own code stores on disk
    engine_problem: str | None = None  # why it cannot generate

    @cached_property
    def specs(self) -> tuple[Spec, ...]:
        """Each distinct block, mixers first."""
        distinct = dict.fromkeys(block for layer in self.stack for block in layer.blocks)
        return tuple(sorted(distinct, key=lambda spec: not isinstance(spec, Mixer)))

    def find[Kind](self, kind: type[Kind]) -> Kind | None:
        return next((spec for spec in self.specs if isinstance(spec, kind)), None)

    def shape_flags(self) -> dict[str, Any]:
        """Those of its blocks. Where two differ, the earlier counts."""
        return {flag: value for spec in reversed(self.specs) for flag, value in spec.shape_flags().items()}

    def engine_caches(self, serving: Serving) -> list[CacheBytes]:
        """One for each layer that has a mixer."""
        blocks = (block for layer in self.stack for block in layer.blocks)
        return [block.engine_cache(serving) for block in blocks if isinstance(block, Mixer)]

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
        return tuple(layer.blocks[0].kind for layer in self.stack if isinstance(layer.blocks[0], Mixer))

    @property
    def gdn(self) -> GdnShape | None:
        return spec.shape if (spec := self.find(GatedDeltaNet)) else None

    @property
    def moe(self) -> MoeShape | None:
        return spec.shape if (spec := self.find(Moe)) else None

    @property
    def kv_heads(self) -> int:
        return spec.kv_heads if (spec := self.find(Attention)) else 1

    @property
    def head_dim(self) -> int:
        return spec.head_dim if (spec := self.find(Attention)) else 1
