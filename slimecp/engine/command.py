"""The command line of an SGLang server: our defaults, then the user's flags, which win."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from slimecp.blocks import Serving
from slimecp.config import Config
from slimecp.config.fp8 import engines_quantise_at_start, has_fp8_weights
from slimecp.config.tower import FEATURE_CACHE_VARIABLE, asks_for_images, trains_tower
from slimecp.engine.draft import uses_own_head
from slimecp.engine.options import server_options
from slimecp.planner.engine_cache import EngineCache

KEY_VARIABLE = "SLIMECP_ENGINE_KEY"  # for the control routes
API_KEY_VARIABLE = "SLIMECP_ENGINE_API_KEY"
FP8_VARIABLE = "SLIMECP_ENGINE_FP8"  # set if its weights are
QUANTISER_VARIABLE = "SLIMECP_ENGINE_QUANTISER"  # the back end with which an engine quantises as it starts

_CPU_CACHE_BYTES = 2 << 30  # for the KV cache, and again for recurrent states
_CPU_MAX_TOKENS = 1 << 18
_CPU_TOKENS_OF_UNKNOWN_SIZE = 1 << 14
_CPU_MAX_REQUESTS = 256
_DEFAULT_DRAFT_STEPS = 3
_STATES_PER_REQUEST = 4  # SGLang keeps spare recurrent states for its prefix cache


@dataclass(frozen=True)
class ServerAddress:
    host: str
    port: int
    nccl_port: int
    rendezvous: str  # host:port on the engine's first node; SGLang also uses the ports that follow it


def server_arguments(config: Config, address: ServerAddress, nodes: int, node_rank: int, seed: int) -> list[str]:
    defaults: dict[str, object] = {
        "--model-path": config.model_dir,
        "--dtype": config.dtype,
        "--random-seed": seed,
        "--log-level-http": "warning",
    }
    if uses_own_head(config, server_options(config).values):
        # Without a path, SGLang leaves the draft's keys and values out of its budget, and overruns its share.
        defaults["--speculative-draft-model-path"] = config.model_dir
    placement = {
        "--device": config.device,
        "--host": address.host,
        "--port": address.port,
        "--nccl-port": address.nccl_port,
        "--dist-init-addr": address.rendezvous,
        "--nnodes": nodes,
        "--node-rank": node_rank,
        "--tp-size": config.cluster.rollout_num_gpus_per_engine,
    }
    switches = ["--skip-server-warmup"]
    if config.model.trust_remote_code:
        switches.append("--trust-remote-code")
    if os.environ.get("SGLANG_VIT_ENABLE_CUDA_GRAPH") and asks_for_images(config.flat()):
        switches.append("--enable-precise-embedding-interpolation")  # else its graphs stretch the positions otherwise
    if config.routing.use_rollout_routing_replay:
        switches.append("--enable-return-routed-experts")
    if config.device == "cpu":
        defaults |= _cpu_sizes(config) | {"--attention-backend": "torch_native"}
        switches += ["--disable-overlap-schedule", "--sleep-on-idle"]
    else:
        defaults |= _gpu_sizes(config)
        switches.append("--enable-metrics")
        if config.cluster.offload_rollout:
            # No sync restores a draft that is not trained, nor the buffers of one that is.
            switches += ["--enable-memory-saver", "--enable-draft-weights-cpu-backup"]
            if config.fleets.role == "frozen":
                switches.append("--enable-weights-cpu-backup")
            # The memory saver can release decoding's graphs, but prefill's default kind refuses to run under it.
            switches.append("--disable-prefill-cuda-graph")
            # Else each scheduler spins on a core while the trainer runs. Under DP attention one asleep stalls all.
            given = server_options(config).values
            if not (given.get("sglang_enable_dp_attention") or (given.get("sglang_attn_dp_size") or 1) > 1):
                switches.append("--sleep-on-idle")
    return [*flag_list(defaults), *switches, *server_options(config).arguments, *flag_list(placement)]


def server_environment(config: Config) -> dict[str, str]:
    variables = {
        "SGLANG_MAMBA_CONV_DTYPE": config.dtype,  # else bfloat16, whatever the model's dtype
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # the router's first check must not wait for a token
    }
    if has_fp8_weights(config):
        variables[FP8_VARIABLE] = "1"
    if engines_quantise_at_start(config):
        variables[QUANTISER_VARIABLE] = config.model.gdn_backend
    if config.known_architecture and trains_tower(config):
        variables[FEATURE_CACHE_VARIABLE] = "0"  # no flush empties that cache, so it would outlive a sync
    # Else a server whose scheduler has failed waits a minute for a core dump, and so does the request that met it.
    defaults = {"SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0"}
    if config.device == "cuda" and config.cluster.offload_rollout:
        defaults["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = "1"  # else releasing the CUDA graphs frees nothing
    if config.cluster.colocate:
        # These checks end the server, where a warning will do: its GPUs differ in free memory beside a trainer's
        # stages, and a cache slot that goes uncounted comes back with the next flush.
        defaults["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
        defaults["SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE"] = "0"
    return variables | {name: os.environ.get(name, value) for name, value in defaults.items()}


def flag_list(flags: Mapping[str, object]) -> list[str]:
    return [text for flag, value in flags.items() for text in (flag, str(value))]


def _gpu_sizes(config: Config) -> dict[str, object]:
    given, sizes = server_options(config).values, dict[str, object]()
    if config.known_architecture and (ratio := EngineCache.of(config).derived_ratio()):
        sizes["--mamba-full-memory-ratio"] = ratio  # else recurrent states get 47% of the cache, whatever the length
    # Left unsaid it is 48. The cache's size still bounds it, except without a prefix cache, where it sets that size.
    if given.get("sglang_speculative_algorithm") and not given["sglang_disable_radix_cache"]:
        sizes["--max-running-requests"] = config.engine.sglang_server_concurrency
    return sizes


def _cpu_sizes(config: Config) -> dict[str, object]:
    """Left alone, SGLang fills most of the machine's memory with its caches."""
    if config.known_architecture is None:  # a frozen model of a family that only SGLang knows
        tokens = max(_CPU_TOKENS_OF_UNKNOWN_SIZE, (config.rollout.rollout_max_context_len or 0) + 16)
        return {"--max-total-tokens": tokens, "--max-running-requests": _CPU_MAX_REQUESTS}
    layers = config.architecture.engine_caches(Serving(ranks=1, width=4, kv_width=4, state_width=4))
    token_bytes, state_bytes = sum(layer.token for layer in layers), sum(layer.request for layer in layers)
    tokens = min(_CPU_CACHE_BYTES // max(1, token_bytes), _CPU_MAX_TOKENS)
    longest = config.rollout.rollout_max_context_len or 0
    sizes: dict[str, object] = {"--max-total-tokens": max(tokens, longest + 16)}
    given = server_options(config).values
    requests = given.get("sglang_max_running_requests")
    if state_bytes:
        steps = given.get("sglang_speculative_num_steps") or _DEFAULT_DRAFT_STEPS
        candidates = steps + 1 if given.get("sglang_speculative_algorithm") else 0  # each has a state of its own
        affordable = _CPU_CACHE_BYTES // ((_STATES_PER_REQUEST + candidates) * state_bytes)
        requests = requests or max(1, min(affordable, _CPU_MAX_REQUESTS))
        sizes["--max-mamba-cache-size"] = _STATES_PER_REQUEST * requests
    return sizes | {"--max-running-requests": requests or _CPU_MAX_REQUESTS}
