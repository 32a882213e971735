"""A whole model: its layers, between an embedding and a head, and the parts that it has besides."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from slimecp.blocks.layer import Layer
from slimecp.blocks.spec import CacheBytes, Mixer, Serving, Spec
from slimecp.blocks.table import Entry, Part
from slimecp.blocks.tower import Tower


@dataclass(frozen=True)
class TensorNames:
    """On disk, of the tensors that belong to no block. The layers' norms' are relative to their layer."""

    embedding: str = "model.embed_tokens.weight"
    layer: str = "model.layers.{}."
    norms: tuple[str, ...] = ("input_layernorm.weight", "post_attention_layernorm.weight")  # by their blocks' places
    final_norm: str = "model.norm.weight"
    output: str = "lm_head.weight"


@dataclass(frozen=True)
class MtpForm:
    """The names on disk of an MTP head's modules, and how the engines' draft joins its two inputs."""

    embedding_norm: str = "mtp.pre_fc_norm_embedding"
    hidden_norm: str = "mtp.pre_fc_norm_hidden"
    joining: str = "mtp.fc"
    layer: str = "mtp.layers.0."
    final_norm: str = "mtp.norm"
    hidden_first: bool = False  # among the inputs of `joining`
    blanks_first_embedding: bool = False  # at its first position it sees zeros in place of the token


@dataclass(frozen=True)
class Addition:
    """A part beside the text model. Without entries it is not trained: exports copy it, and engines keep their own."""

    part: Part
    modules: tuple[str, ...]  # one of these is in the path of each of its tensors: on disk, in slime and in an engine
    entries: tuple[Entry, ...] = ()  # each parameter is named by its whole path in the model


_UNTRAINED = (Addition(Part.TOWER, ("visual", "vision_model")), Addition(Part.DRAFT, ("mtp",)))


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
    # transformers' `rope_parameters`, with `rope_type`, `rope_theta` and `partial_rotary_factor`.
    rope: dict[str, Any] = field(hash=False)
    zero_centered_norm: bool = False
    names: TensorNames = TensorNames()
    additions: tuple[Addition, ...] = _UNTRAINED  # a checkpoint may lack those that are not trained
    mtp_layer: Layer | None = None  # that of the MTP head, in a family whose checkpoints may have one
    mtp_form: MtpForm = MtpForm()
    vision: Tower | None = None  # the checkpoint's. Only a job with images holds it: see `tower`
    embedding_scale: float = 1.0
    initial_deviation: float = 0.02  # of an untrained model's matrices
    # Constants that its own code stores on disk.
    buffers: dict[str, tuple[float, ...]] = field(default_factory=dict, hash=False)
    engine_problem: str | None = None  # why it cannot generate
    stored_in_fp8: bool = field(default=False, compare=False)  # its checkpoint is, and so its engines are

    @cached_property
    def specs(self) -> tuple[Spec, ...]:
        """Each distinct block, mixers first."""
        layers = (*self.stack, self.mtp_layer) if self.mtp_layer and self.trains_draft else self.stack
        distinct = dict.fromkeys(block for layer in layers for block in layer.blocks)
        return tuple(sorted(distinct, key=lambda spec: not isinstance(spec, Mixer)))

    def find[Kind](self, kind: type[Kind]) -> Kind | None:
        return next((spec for spec in self.specs if isinstance(spec, kind)), None)

    @property
    def trains_draft(self) -> bool:
        return any(addition.part is Part.DRAFT and addition.entries for addition in self.additions)

    def with_draft(self, entries: Iterable[Entry]) -> "Architecture":
        """With none, the trainer does not hold the draft."""
        return self._with_entries(Part.DRAFT, entries)

    @cached_property
    def tower(self) -> Tower | None:
        """The vision tower, if the trainer holds it."""
        return self.vision if any(each.part is Part.TOWER and each.entries for each in self.additions) else None

    def with_tower(self) -> "Architecture":
        return self._with_entries(Part.TOWER, self.vision.entries() if self.vision else ())

    def _with_entries(self, part: Part, entries: Iterable[Entry]) -> "Architecture":
        added = (replace(each, entries=tuple(entries)) if each.part is part else each for each in self.additions)
        return replace(self, additions=tuple(added))

    def addition_of(self, tensor: str) -> Part | None:
        """The part that a tensor of that name belongs to, or None for the text model."""
        parts = (each.part for each in self.additions for module in each.modules if f".{module}." in f".{tensor}")
        return next(parts, None)

    def in_same_parts[Value](self, stored: dict[str, Value], wanted: Iterable[str]) -> dict[str, Value]:
        """Of a checkpoint's tensors, those of the parts that are wanted from it. It need not hold the others."""
        parts = set(map(self.addition_of, wanted))
        return {name: value for name, value in stored.items() if self.addition_of(name) in parts}

    def leaves_untrained(self, tensor: str) -> bool:
        """Whether a tensor of that name belongs to a part that the trainer does not hold."""
        untrained = (module for addition in self.additions if not addition.entries for module in addition.modules)
        return any(f".{module}." in f".{tensor}" for module in untrained)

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
