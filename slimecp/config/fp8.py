"""What is in FP8 in a job's engines, and whether the model, the engines' layout and the cards can take it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pynvml

from slimecp.blocks import Architecture, Attention, GatedDeltaNet, Mlp, Moe, Spec
from slimecp.blocks.fp8 import BLOCK, is_cut_in_whole_blocks, runs_of
from slimecp.blocks.table import Split
from slimecp.config.device import ask_driver
from slimecp.config.job import Config
from slimecp.config.passthrough import passthrough_attributes

LEAST_CAPABILITY = (8, 9)
OLD_CARD = "FP8 engines need sm_89 or later, such as an H100: on older cards SGLang repacks weights for good"


def asks_for_fp8_weights(server_args: Sequence[str]) -> bool:
    return passthrough_attributes(server_args).get("sglang_quantization") == "fp8"


def asks_for_fp8_cache(server_args: Sequence[str]) -> bool:
    return str(passthrough_attributes(server_args).get("sglang_kv_cache_dtype")).startswith("fp8")


def engines_use_fp8(server_args: Sequence[str], model: Architecture | None) -> bool:
    """For their weights or their keys and values."""
    return bool(model and model.stored_in_fp8) or asks_for_fp8_weights(server_args) or asks_for_fp8_cache(server_args)


def has_fp8_weights(config: Config) -> bool:
    """Of the job's engines."""
    stored = config.known_architecture is not None and config.architecture.stored_in_fp8
    return (stored or asks_for_fp8_weights(config.engine.server_args)) and not config.debug.debug_train_only


def has_fp8_cache(config: Config) -> bool:
    return asks_for_fp8_cache(config.engine.server_args) and not config.debug.debug_train_only


def engines_quantise_at_start(config: Config) -> bool:
    """In the form that a sync sends. SGLang quantises a frozen model in its own way."""
    return config.fleets.role != "frozen" and has_fp8_weights(config) and not config.architecture.stored_in_fp8


@dataclass(frozen=True)
class EngineSplit:
    """Between how many of an engine's ranks each kind of matrix is cut."""

    mixers: int
    mlp: int
    experts: int
    shared_expert: int

    @classmethod
    def of(cls, config: Config, gpus: int) -> "EngineSplit":
        flags = passthrough_attributes(config.engine.server_args)
        on_gpu = flags if config.device == "cuda" else {}  # a CPU engine is not given these
        replicas = _size(on_gpu, "dp_size", "data_parallel_size") if on_gpu.get("sglang_enable_dp_attention") else None
        exchanges_tokens = on_gpu.get("sglang_moe_a2a_backend", "none") != "none"
        expert_ranks = gpus if exchanges_tokens else _size(flags, "ep_size", "expert_parallel_size", "ep") or 1
        return cls(
            mixers=max(1, gpus // (_size(on_gpu, "attn_dp_size") or replicas or 1)),
            mlp=_size(on_gpu, "moe_dense_tp_size") or gpus,
            experts=max(1, gpus // expert_ranks),
            shared_expert=1 if exchanges_tokens else gpus,
        )

    def input_ranks(self, tensor: str) -> int:
        """Between how many ranks the columns of that quantised matrix are cut."""
        if tensor.endswith((".o_proj.weight", ".out_proj.weight")):
            return self.mixers
        if ".down_proj" not in tensor and ".w2." not in tensor:
            return 1
        return self.experts if ".experts." in tensor else self.shared_expert if ".shared_expert" in tensor else self.mlp


def _size(flags: dict[str, Any], *names: str) -> int | None:
    """SGLang's parser judges the values."""
    values = (flags.get(f"sglang_{name}") for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def fp8_problems(config: Config) -> Iterator[str]:
    method = passthrough_attributes(config.engine.server_args).get("sglang_quantization", "fp8")
    if method != "fp8" and not config.debug.debug_train_only:
        yield f"--sglang-quantization {method} is not supported, only fp8: such engines cannot take a weight sync"
    if config.known_architecture is None:
        return
    if has_fp8_weights(config):
        cause = "an FP8 --hf-checkpoint" if config.architecture.stored_in_fp8 else "--sglang-quantization fp8"
        yield from (f"{cause}: {problem}" for problem in _engine_problems(config))
    if config.model.quantization_aware:
        yield from (f"--quantization-aware {problem}" for problem in _rounding_problems(config))


def _engine_problems(config: Config) -> Iterator[str]:
    if config.device == "cuda" and _has_old_cards(config):
        yield OLD_CARD
    gpus = config.cluster.rollout_num_gpus_per_engine
    if ragged := next(_ragged_slices(config, 1), None):
        yield f"the model's sizes must be multiples of {BLOCK}, and {ragged}"
    elif ragged := next(_ragged_slices(config, gpus), None):
        fitting = max(size for size in range(1, gpus) if gpus % size == 0 and not any(_ragged_slices(config, size)))
        yield (
            f"at --rollout-num-gpus-per-engine {gpus}, {ragged} on a rank, which is no multiple of {BLOCK}; "
            f"use {fitting}" + ", or split the experts with --sglang-ep-size" * ragged.startswith("an expert")
        )
    elif config.device == "cpu" and (attention := config.architecture.find(Attention)) and attention.kv_heads < gpus:
        yield f"on a CPU, --rollout-num-gpus-per-engine cannot exceed the model's {attention.kv_heads} KV heads"


def _has_old_cards(config: Config) -> bool:
    """If this machine has no card, the trainer's ranks ask theirs as they start."""
    if config.cluster.gpu_type:
        return config.cluster.gpu_type == "A100"
    found = ask_driver(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByIndex(0)))
    return found is not None and tuple(found) < LEAST_CAPABILITY


def _ragged_slices(config: Config, gpus: int) -> Iterator[str]:
    split = EngineSplit.of(config, gpus)
    slices: list[tuple[str, float]] = [("the hidden size", config.architecture.hidden_size)]
    for spec in config.architecture.specs:
        if isinstance(spec, Attention):
            slices.append(("the queries' width", spec.mixed_size / split.mixers))
            slices.append(("the keys' width", max(1, spec.kv_heads / split.mixers) * spec.head_dim))
        elif isinstance(spec, GatedDeltaNet):
            slices += [("a GDN projection's width", size / split.mixers) for size in spec.shape.qkv_sizes]
        elif isinstance(spec, Mlp):
            slices.append(("the MLP's width", spec.size / split.mlp))
        elif isinstance(spec, Moe):
            slices.append(("the shared expert's width", spec.shape.shared_expert_size / split.shared_expert))
            slices.append(("an expert's width", spec.shape.expert_size / split.experts))
            slices.append(("the width of the experts' input", spec.routed_size))
        else:
            slices += _slices_of_entries(spec, split.mixers)
    return (f"{what} is {size:g}" for what, size in slices if size % BLOCK)


def _slices_of_entries(spec: Spec, ranks: int) -> Iterator[tuple[str, float]]:
    """For a block that engines cut as the trainer does."""
    runs = (run for entry in spec.entries("") for run, quantised in runs_of(entry) if quantised)
    for split, part in ((run.split, part) for run in runs for part in run.parts):
        name, width = part[0].tensor.name.removesuffix(".weight"), part[0].tensor.shape[-1]
        yield f"the input of {name}", width / (ranks if split is Split.COLUMNS else 1)
        if split is Split.ROWS:
            yield f"the output of {name}", sum(rows.count for rows in part) / ranks


def trainer_cuts(config: Config) -> dict[Split, int]:
    tp, ep = config.parallel.tensor_model_parallel_size, config.parallel.expert_model_parallel_size
    return {Split.NONE: 1, Split.ROWS: tp, Split.COLUMNS: tp, Split.EXPERTS: ep}


def _rounding_problems(config: Config) -> Iterator[str]:
    if not (has_fp8_weights(config) or config.debug.debug_train_only):
        yield "needs engines with FP8 weights: add --sglang-quantization fp8"
        return
    if config.lora.settings:
        yield "cannot be used with LoRA: the engines round the merged weights, which the trainer never multiplies by"
    cuts = trainer_cuts(config)
    runs = (run for spec in config.architecture.specs for entry in spec.entries("") for run in runs_of(entry))
    ragged = (run for run, quantised in runs if quantised and not is_cut_in_whole_blocks(run, cuts[run.split]))
    if entry := next(ragged, None):
        yield (
            f"needs whole blocks of {BLOCK} x {BLOCK} on each rank, which {entry.parameter} does not have at "
            f"--tensor-model-parallel-size {cuts[Split.ROWS]}"
        )
