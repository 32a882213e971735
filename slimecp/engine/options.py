"""The `--sglang-*` and `--router-*` flags, checked by the parsers of SGLang and its router."""

import argparse
import difflib
import functools
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from slimecp.blocks.fp8 import UNQUANTISED_MODULES, quantization_config
from slimecp.config import Config
from slimecp.config.architecture import read_config_json
from slimecp.config.engine_groups import engine_groups
from slimecp.config.fp8 import engines_quantise_at_start, has_fp8_weights
from slimecp.config.passthrough import split_passthrough
from slimecp.config.rope_override import Override
from slimecp.config.secrets import ENGINE_KEYS
from slimecp.engine.draft import check_head_exists, check_speculation
from slimecp.errors import UsageError

logger = logging.getLogger(__name__)

_RENAMED = {
    "--mamba-scheduler-strategy": "--mamba-radix-cache-strategy",
    "--cuda-graph-bs": "--cuda-graph-bs-decode",
    "--cuda-graph-max-bs": "--cuda-graph-max-bs-decode",
    "--piecewise-cuda-graph-tokens": "--cuda-graph-bs-prefill",
    "--piecewise-cuda-graph-max-tokens": "--cuda-graph-max-bs-prefill",
    "--disable-piecewise-cuda-graph": "--disable-prefill-cuda-graph",
}
_PLACED_BY_THE_JOB = "the job places its engines itself"
_REFUSED = {
    "sglang_model_path": "engines serve --hf-checkpoint",
    "sglang_trust_remote_code": "use --trust-remote-code",
    "router_port": "use --sglang-router-port",
    "router_worker_urls": "use --rollout-external-engine-addrs",
    "router_control_plane_api_keys": "the job guards those routes with a key of its own",
    "router_api_key": "plugins call the router without a key",
} | {
    f"sglang_{name}": _PLACED_BY_THE_JOB
    for name in ("host", "port", "nccl_port", "dist_init_addr", "nnodes", "node_rank", "base_gpu_id", "device")
}
# What these ask for, cached prompts and sessions that stay on their engine, the job's own router does too.
_OWN_POLICIES = {("--router-policy", policy) for policy in ("cache_aware", "consistent_hashing", "manual")}
# GPU kernels and layouts. None of them changes the distribution of samples.
_GPU_ONLY = (
    "sglang_attention_backend",
    "sglang_attn_dp_size",
    "sglang_cuda_graph_",
    "sglang_decode_attention_backend",
    "sglang_deepep_",
    "sglang_dp_size",
    "sglang_enable_dp_",
    "sglang_enable_memory_saver",
    "sglang_linear_attn_",
    "sglang_mamba_radix_cache_strategy",
    "sglang_mem_fraction_static",
    "sglang_moe_a2a_backend",
    "sglang_moe_dense_tp_size",
    "sglang_moe_runner_backend",
    "sglang_page_size",
    "sglang_prefill_attention_backend",
    "sglang_speculative_attention_mode",
    "sglang_speculative_draft_attention_backend",
    "sglang_speculative_moe_",
)


@dataclass(frozen=True)
class Options:
    """What the user passes to one program."""

    arguments: tuple[str, ...] = field(default=(), repr=False)  # in the program's own spelling
    values: Mapping[str, Any] = field(default_factory=dict, repr=False)  # by prefixed name, defaults included


def server_options(config: Config) -> Options:
    options = _read("sglang", config.engine.server_args, config.device)
    _check_server_layout(options.values, config)
    check_speculation(config, options.values, options.arguments)
    if config.device == "cuda" and config.dtype == "float32" and has_fp8_weights(config):
        raise UsageError("--fp32 cannot be used with FP8 engines on GPUs, where SGLang's FP8 products give 16 bits")
    return options


def router_options(config: Config) -> Options:
    return _read("router", config.engine.router_args, config.device)


def model_override(config: Config) -> list[str]:
    """Arguments that follow the user's and replace its override by the complete one, which the trainer has too."""
    if config.fleets.role == "frozen":
        return []
    override = Override.among(config.engine.server_args)
    entries = override.for_engines(read_config_json(config.model_dir), config.architecture)
    if engines_quantise_at_start(config):
        entries["quantization_config"] = quantization_config(list(UNQUANTISED_MODULES))
    return ["--json-model-override-args", json.dumps(entries)] if entries else []


def engine_keys(config: Config) -> tuple[str | None, str | None]:
    """The user's ordinary key and admin key, each from its flag or else its variable."""
    given = server_options(config).values
    api_key, admin_key = (
        given.get(flag[2:].replace("-", "_")) or os.environ.get(variable) or None
        for flag, variable in ENGINE_KEYS.items()
    )
    for flag, key in zip(ENGINE_KEYS, (api_key, admin_key), strict=True):
        if key and not (key.isascii() and key.isprintable() and key == key.strip()):  # httpx would quote it
            raise UsageError(f"{flag} must be printable ASCII, without white space at either end")
    return api_key, admin_key


def uses_stock_router(config: Config) -> bool:
    """Whether requests go through sglang-router: the user's, or one started for flags that only it has."""
    if config.engine.sglang_router_ip:
        return True
    given = split_passthrough(config.engine.router_args, ())[1]
    return any(flag != "--router-host" and (flag, *values) not in _OWN_POLICIES for flag, values in given.items())


def plugin_attributes(config: Config) -> dict[str, Any]:
    """The `args.sglang_x` and `args.router_x` that plugins see. Raises `UsageError` for a bad flag."""
    engine_keys(config)
    values = {**server_options(config).values, **router_options(config).values}
    for group in engine_groups(config):
        try:
            check_head_exists(group, server_options(group).values)
        except UsageError as error:
            raise UsageError(f"the options of the engines of {group.fleets.name or 'the policy'}: {error}") from None
    return {name: value for name, value in values.items() if not name.endswith("api_key")}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message.replace("argument --", f"--{self.prog}-").replace("/--", f"/--{self.prog}-"))


@functools.cache
def _read(program: str, tokens: tuple[str, ...], device: str) -> Options:
    if not tokens:
        return Options()
    parser = _parser(program)
    actions = parser._option_string_actions
    checked: list[str] = []
    kept: list[str] = []
    old_names, ignored = {}, []
    for flag, values in split_passthrough(tokens, ())[1].items():
        option = "--" + flag.removeprefix(f"--{program}-")
        renamed = option not in actions and _RENAMED.get(option) in actions
        if renamed:
            option = _RENAMED[option]
            logger.info("%s is now called --%s-%s; passing it on under that name", flag, program, option[2:])
        if option not in actions:
            close = difflib.get_close_matches(option, [*actions, *(_RENAMED if program == "sglang" else ())], n=1)
            raise UsageError(f"unknown flag {flag}" + (f"; did you mean --{program}-{close[0][2:]}?" if close else ""))
        name = f"{program}_{actions[option].dest}"
        if name in _REFUSED:
            raise UsageError(f"{flag} is not supported: {_REFUSED[name]}")
        if renamed:
            old_names[flag[2:].replace("-", "_")] = name
        if extra := parser.parse_known_args([option, *values])[1]:
            raise UsageError(
                f"{flag} does not take " + ("two values" if flag in ENGINE_KEYS else f"the value {extra[0]!r}")
            )
        checked += [option, *values]
        if device == "cpu" and name.startswith(_GPU_ONLY):
            ignored.append(flag)
        elif flag not in ENGINE_KEYS:
            kept += [option, *values]
    if ignored:
        logger.info("No effect on a CPU: %s", ", ".join(ignored))
    parsed = {f"{program}_{name}": value for name, value in vars(parser.parse_args(checked)).items()}
    return Options(tuple(kept), parsed | {old: parsed[new] for old, new in old_names.items()})


@functools.cache
def _parser(program: str) -> _Parser:
    parser = _Parser(prog=program, add_help=False, allow_abbrev=False)
    if program == "sglang":
        logger.info("Checking the --sglang-* flags")
        from sglang.srt.server_args import ServerArgs

        ServerArgs.add_cli_args(parser)
        parser._option_string_actions["--model-path"].required = False
    else:
        from sglang_router.router_args import RouterArgs

        RouterArgs.add_cli_args(parser)
    return parser


def _check_server_layout(values: Mapping[str, Any], config: Config) -> None:
    if not values:
        return
    if values["sglang_tp_size"] not in (1, config.cluster.rollout_num_gpus_per_engine):
        raise UsageError("--sglang-tp-size differs from --rollout-num-gpus-per-engine, which sets it")
    if values["sglang_pp_size"] > 1:
        raise UsageError("--sglang-pp-size is not supported: SGLang's weight updates do not address pipeline stages")
    if values["sglang_dp_size"] > 1 and not values["sglang_enable_dp_attention"]:
        raise UsageError("--sglang-dp-size needs --sglang-enable-dp-attention; for whole replicas, use more engines")
    if values["sglang_enable_deterministic_inference"] and config.device == "cpu":
        raise UsageError("--sglang-enable-deterministic-inference needs a GPU")
    chunk = values["sglang_chunked_prefill_size"]  # None leaves it to SGLang
    if config.routing.use_rollout_routing_replay and chunk is not None and chunk < 1:
        raise UsageError(
            "--use-rollout-routing-replay needs a positive --sglang-chunked-prefill-size, by which SGLang sizes "
            "its record of the experts"
        )
