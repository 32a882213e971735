"""How an engine on GPUs divides its cache between keys and values and recurrent states, and what then fits in it.

The sums follow SGLang's. Its `--mamba-full-memory-ratio` is the states' bytes over those of the keys and values.
"""

import math
from dataclasses import dataclass
from typing import Any

from slimecp.blocks import CacheBytes, Moe, Serving
from slimecp.config import Config
from slimecp.config.engine_groups import engine_groups
from slimecp.config.passthrough import passthrough_attributes
from slimecp.planner.engine_weights import engine_weight_bytes
from slimecp.planner.estimate import engine_share
from slimecp.planner.workload import implied_context

_SGLANG_RATIO = 0.9
_LEAST_RATIO, _MOST_RATIO = 0.05, 4.0  # either part keeps room for a sample, whatever was expected
_DEFAULT_DRAFT_TOKENS = 4
_ENGINE_FLAGS = {"colocate", "rollout_num_gpus", "rollout_num_gpus_per_engine", "eval_num_gpus"}


@dataclass(frozen=True)
class EngineCache:
    """Bytes are those of one GPU."""

    config: Config
    token_bytes: int
    state_bytes: int  # of all the recurrent states that a running request takes
    replicas: int  # under data-parallel attention, each has samples of its own
    layers: list[CacheBytes]  # of the policy, and of one sample

    @classmethod
    def of(cls, config: Config) -> "EngineCache":
        flags, shape, width = engine_flags(config), config.architecture, config.dtype_bytes
        replicas = flag_number(flags, "dp_size", "data_parallel_size") if flags.get("enable_dp_attention") else None
        ranks = max(1, config.cluster.rollout_num_gpus_per_engine // int(replicas or 1))
        has_draft = "speculative_algorithm" in flags
        kv_width = 1 if str(flags.get("kv_cache_dtype")).startswith("fp8") else width
        state_width = 2 if flags.get("mamba_ssm_dtype") in ("bfloat16", "float16") else 4
        layers = shape.engine_caches(Serving(ranks, width, kv_width, state_width))
        # A draft is one more layer of attention, and the engine keeps a state for each token that it drafts.
        token = sum(layer.token for layer in layers) + has_draft * max(layer.token for layer in layers)
        drafts = has_draft * int(flag_number(flags, "speculative_num_draft_tokens") or _DEFAULT_DRAFT_TOKENS)
        state = (_states_per_request(flags) + drafts) * sum(layer.request for layer in layers)
        return cls(config, token, state, int(replicas or 1), layers)

    def derived_ratio(self) -> float | None:
        """Makes both parts fill up together when running samples have half the longest length, as growing ones do.

        None if the model has only one of the two parts, or if no flag gives a length.
        """
        rollout, evaluation = self.config.rollout, self.config.eval
        if not (self.state_bytes and self.token_bytes):
            return None
        if not (rollout.rollout_max_context_len or rollout.rollout_max_response_len):
            return None
        length = implied_context(self.config).length
        # Prompts of unknown length, or longer evaluations, need the room that SGLang would have left them.
        bounded = bool(rollout.rollout_max_prompt_len) and length >= max(
            evaluation.eval_max_context_len or 0, evaluation.eval_max_response_len or 0
        )
        ratio = self.state_bytes / (self.token_bytes * length / 2)
        return round(max(_LEAST_RATIO, min(ratio, _MOST_RATIO if bounded else _SGLANG_RATIO)), 3)

    @property
    def ratio(self) -> float:
        if not self.state_bytes:
            return 0.0
        return (
            flag_number(engine_flags(self.config), "mamba_full_memory_ratio") or self.derived_ratio() or _SGLANG_RATIO
        )

    def samples(self, length: int, card: int) -> int:
        """Of this length that run at once on cards of `card` bytes, if they share no prefix."""
        tokens, for_states = self._divided(card)
        limits = [tokens // length] + ([for_states // self.state_bytes] if self.state_bytes else [])
        held = self.replicas * min(limits)
        return int(min(held, flag_number(engine_flags(self.config), "max_running_requests") or held))

    def limits(self, card: int) -> tuple[float, float]:
        """Of a whole engine: the tokens that its cache holds, and the requests that it can run at once."""
        tokens, for_states = self._divided(card)
        requests = self.replicas * (for_states // self.state_bytes) if self.state_bytes else math.inf
        return self.replicas * tokens, min(
            requests, flag_number(engine_flags(self.config), "max_running_requests") or requests
        )

    def pinned_for_routing(self, card: int) -> int:
        """Host bytes in which each of an engine's ranks records the experts of every cached token, as int32."""
        shape = self.config.architecture
        if not (self.config.routing.use_rollout_routing_replay and (moe := shape.find(Moe))):
            return 0
        return int(self._divided(card)[0]) * shape.layers * moe.shape.top_k * 4

    def _divided(self, card: int) -> tuple[float, float]:
        """The tokens that the cache holds, and its bytes for recurrent states."""
        config, flags = self.config, engine_flags(self.config)
        weights = engine_weight_bytes(config)
        room = max(0, engine_share(config) * card - weights / config.cluster.rollout_num_gpus_per_engine)
        for_states = room * self.ratio / (1 + self.ratio)
        if slots := flag_number(flags, "max_mamba_cache_size"):
            for_states = min(room, slots / self.replicas / _states_per_request(flags) * self.state_bytes)
        tokens = (room - for_states) / max(1, self.token_bytes)
        return min(tokens, flag_number(flags, "max_total_tokens") or tokens), for_states


def _states_per_request(flags: dict[str, Any]) -> int:
    """SGLang keeps spare states for its prefix cache, and more to overlap scheduling."""
    if flags.get("disable_radix_cache"):
        return 1
    overlaps = not flags.get("disable_overlap_schedule")
    strategy = flags.get("mamba_radix_cache_strategy") or flags.get("mamba_scheduler_strategy")
    spare = {"no_buffer": 0, "extra_buffer": 1 + overlaps, "extra_buffer_lazy": 1}
    return 3 + spare.get(str(strategy), 2 * overlaps)


def engine_flags(config: Config) -> dict[str, Any]:
    given = passthrough_attributes(config.engine.server_args)
    return {name.removeprefix("sglang_"): value for name, value in given.items()}


def flag_number(flags: dict[str, Any], *names: str) -> float | None:
    """SGLang's parser judges the values; the planner runs without it."""
    return next((value for name in names if isinstance(value := flags.get(name), int | float) and value > 0), None)


def describes_engines(config: Config) -> bool:
    return bool(config.engine.server_args or config.given & _ENGINE_FLAGS)


def engines_hold_a_sample(config: Config, length: int, card: int) -> bool:
    """True also if the job starts no engines, or if its flags leave them out, as those of a plan may."""
    described = describes_engines(config)
    groups = (group for group in engine_groups(config) if group.known_architecture)
    return not described or all(EngineCache.of(group).samples(length, card) > 0 for group in groups)
