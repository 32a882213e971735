"""The fields that transformers' configurations share. A missing one is a KeyError, and a refused one a ValueError."""

from collections.abc import Mapping, Sequence
from typing import Any

from slimecp.blocks import Architecture, Attention, Layer, Mixer, Mlp, Moe, MoeShape, SoftmaxRouter
from slimecp.blocks.fp8 import is_block_fp8

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def refuse_others(config: Mapping[str, Any], **supported: Any) -> None:
    for key, value in supported.items():
        given = config.get(key, value)
        if given != value and (given or value):
            raise ValueError(f"{key}={given!r} is not supported" + f", only {value!r}" * bool(value))


class Fields:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self.text: dict[str, Any] = config.get("text_config") or config
        self._quantisation = config.get("quantization_config") or self.text.get("quantization_config")
        if self._quantisation and not is_block_fp8(self._quantisation):
            raise ValueError(
                "the checkpoint is quantised (quantization_config) in a way that cannot be trained, such as INT4; "
                "give bf16 or fp32 weights, or FP8 (e4m3) in blocks of 128 x 128 with dynamic activations"
            )
        self.require(mlp_bias=False, use_sliding_window=False)
        self.require(hidden_act="silu", attn_output_gate=True)
        self.hidden_size: int = self.text["hidden_size"]

    def require(self, **supported: Any) -> None:
        refuse_others(self.text, **supported)

    def attention(self, **options: Any) -> Attention:
        if not options.get("qkv_bias"):
            self.require(attention_bias=False)
        heads = self.text["num_attention_heads"]
        kv_heads, head_dim = self.text.get("num_key_value_heads"), self.text.get("head_dim")
        return Attention(self.hidden_size, heads, kv_heads or heads, head_dim or self.hidden_size // heads, **options)

    def mlp(self) -> Mlp:
        return Mlp(self.hidden_size, self.text["intermediate_size"])

    def moe(self, shared_expert_size: int, normalized_by_default: bool) -> Moe:
        sizes = (self.text[key] for key in ("num_experts", "num_experts_per_tok", "moe_intermediate_size"))
        experts, top_k, expert_size = sizes
        normalized = self.text.get("norm_topk_prob", normalized_by_default)
        return Moe(
            self.hidden_size, MoeShape(experts, top_k, expert_size, shared_expert_size), SoftmaxRouter(normalized)
        )

    def mixers(self, by_type: Mapping[str, Mixer], attention_interval: int = 1) -> list[Mixer]:
        """Each layer's, by `layer_types`, or else with full attention at every interval."""
        count = self.text["num_hidden_layers"]
        types = self.text.get("layer_types") or [
            "linear_attention" if (layer + 1) % attention_interval else "full_attention" for layer in range(count)
        ]
        if len(types) != count:
            raise ValueError(f"layer_types has {len(types)} entries but num_hidden_layers is {count}")
        if unknown := set(types) - set(by_type):
            raise ValueError(f"layer type {unknown.pop()!r} is not supported")
        return [by_type[kind] for kind in types]

    def architecture(
        self, family: str, stack: Sequence[Layer], rotary_fraction: float = 1.0, **options: Any
    ) -> Architecture:
        text = self.text
        return Architecture(
            family=family,
            model_type=self._config["model_type"],
            vocab_size=text["vocab_size"],
            hidden_size=self.hidden_size,
            stack=tuple(stack),
            norm_eps=text.get("rms_norm_eps", 1e-6),
            tied_embeddings=bool(self._config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))),
            max_positions=text.get("max_position_embeddings", 32768),
            rope=self._rope(rotary_fraction),
            initial_deviation=text.get("initializer_range", 0.02),
            stored_in_fp8=bool(self._quantisation),
            **options,
        )

    def _rope(self, default_fraction: float) -> dict[str, Any]:
        text = self.text
        # Files written before transformers 5 keep these keys at the top level and under `rope_scaling`.
        rope = dict(text.get("rope_scaling") or text.get("rope_parameters") or {})
        rope.setdefault("rope_type", rope.get("type", "default"))
        rope.setdefault("rope_theta", text.get("rope_theta", 10000.0))
        rope.setdefault("partial_rotary_factor", text.get("partial_rotary_factor", default_fraction))
        if rope["rope_type"] not in _ROPE_TYPES:
            raise ValueError(f"rope_type {rope['rope_type']!r} is not supported; choose from {', '.join(_ROPE_TYPES)}")
        return rope
