"""`--sglang-json-model-override-args`, read so that the trainer, the engines and an export have one rotary embedding.

SGLang merges such a change in some places, replaces in others and ignores it in yet others. So it is merged here, and
everyone is given the complete result.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from slimecp.blocks import Architecture
from slimecp.config.passthrough import split_passthrough
from slimecp.errors import UsageError

FLAG = "--sglang-json-model-override-args"
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
# What transformers and SGLang read alike. The others, such as `attention_factor`, only one of them applies.
_ROPE_KEYS = {"rope_type", "rope_theta", "factor", "original_max_position_embeddings", "beta_fast", "beta_slow"}
_ROPE_KEYS |= {"truncate", "low_freq_factor", "high_freq_factor", "mrope_section", "mrope_interleaved"}
_NEEDED = {"linear": ("factor",), "yarn": ("factor",), "llama3": ("factor", "low_freq_factor", "high_freq_factor")}
_OPTIONAL_NUMBERS = ("original_max_position_embeddings", "beta_fast", "beta_slow")

type Json = dict[str, Any]


@dataclass(frozen=True)
class Override:
    rope: Json  # the text model's entries for positions, wherever they were written
    others: Json  # the rest, as it was written

    @classmethod
    def among(cls, server_args: Sequence[str]) -> "Override":
        return cls.parse(" ".join(split_passthrough(server_args, ())[1].get(FLAG, ["{}"])))

    @classmethod
    def parse(cls, text: str) -> "Override":
        try:
            top = json.loads(text)
        except ValueError as error:
            raise UsageError(f"{FLAG} is not valid JSON: {error}") from None
        if not isinstance(top, dict) or not isinstance(nested := top.pop("text_config", {}), dict):
            raise UsageError(f'{FLAG} must be a JSON object, such as {{"rope_parameters": {{...}}}}')
        rope = {key: section.pop(key) for section in (top, nested) for key in list(section) if _is_positional(key)}
        return cls(rope, top | ({"text_config": nested} if nested else {}))

    def applied(self, config: Json, read: Callable[[Json], Architecture]) -> Architecture:
        """The architecture of a `config.json` under this override, which may change nothing but its positions."""
        shape = read(config)
        others = self.others | self.others.get("text_config", {})
        others.pop("text_config", None)
        try:
            if changed := [key for key in others if read(_updated(config, {key: others[key]})) != shape]:
                raise ValueError(f"only the rotary embedding can be changed, not {', '.join(changed)}")
            return read(with_rope(config, self._merged(shape))) if self.rope else shape
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{FLAG}: {error}") from None

    def for_engines(self, config: Json, shape: Architecture) -> Json:
        """`shape` is the applied one. SGLang's window stays the unscaled length under YaRN unless it is told."""
        rope, positions = shape.rope, shape.max_positions
        if rope["rope_type"] == "yarn" and rope.get("factor") and "original_max_position_embeddings" in rope:
            positions = max(positions, int(rope["factor"] * rope["original_max_position_embeddings"]))
        entries: Json = {"max_position_embeddings": positions} if self.rope or positions != shape.max_positions else {}
        if self.rope:  # SGLang also keeps the older key `type`, which a merge would leave as it was
            entries |= {"rope_parameters": rope | {"type": rope["rope_type"]}, "rope_theta": rope["rope_theta"]}
        if entries and config.get("text_config"):
            entries = {"text_config": self.others.get("text_config", {}) | entries}
        return self.others | entries

    def _merged(self, shape: Architecture) -> Architecture:
        asked = {key: value for key, value in self.rope.items() if key not in _ROPE_SECTIONS}
        positions = asked.pop("max_position_embeddings", shape.max_positions)
        for section in (self.rope[name] or {"type": "default"} for name in _ROPE_SECTIONS if name in self.rope):
            if not isinstance(section, dict):
                raise ValueError(f"{' and '.join(_ROPE_SECTIONS)} must be JSON objects")
            asked |= {"rope_type" if key == "type" else key: value for key, value in section.items()}
        if changed := [key for key, value in asked.items() if key not in _ROPE_KEYS and value != shape.rope.get(key)]:
            raise ValueError(f"the trainer and SGLang would not agree on {', '.join(changed)}; leave it out")
        rope = {key: value for key, value in (shape.rope | asked).items() if key != "type"}
        if rope["rope_type"] in ("yarn", "llama3"):
            rope.setdefault("original_max_position_embeddings", shape.max_positions)
        numbers = {key: rope.get(key) for key in ("rope_theta", *_NEEDED.get(rope["rope_type"], ()))}
        numbers |= {key: rope[key] for key in _OPTIONAL_NUMBERS if key in rope}
        for key, value in (numbers | {"max_position_embeddings": positions}).items():
            if not isinstance(value, int | float) or not value > 0:
                raise ValueError(f"{key} must be a number above 0, not {json.dumps(value)}")
        return replace(shape, rope=rope, max_positions=int(positions))


def with_rope(config: Json, shape: Architecture) -> Json:
    """A `config.json` with the positions of `shape`, in the spelling that the file has."""
    text = dict(config.get("text_config") or config)
    name = "rope_parameters" if "rope_parameters" in text else "rope_scaling"
    text.pop("rope_scaling", None)
    text |= {name: shape.rope, "rope_theta": shape.rope["rope_theta"], "max_position_embeddings": shape.max_positions}
    return config | {"text_config": text} if config.get("text_config") else text


def _is_positional(key: str) -> bool:
    return key.startswith("rope_") or "rotary" in key or key == "max_position_embeddings"


def _updated(config: Json, entries: Json) -> Json:
    return config | entries | ({"text_config": config["text_config"] | entries} if config.get("text_config") else {})
