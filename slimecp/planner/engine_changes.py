"""The changes to a job's engines that the planner may propose, and the ways to place them on the job's GPUs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slimecp.config import Config
from slimecp.config.architecture import read_config_json
from slimecp.config.fp8 import fp8_problems, has_fp8_cache, has_fp8_weights
from slimecp.config.freezing import freezing_problems
from slimecp.config.sections.generation import BUILT_IN_ROLLOUT
from slimecp.planner.changes import Change, splits_heads
from slimecp.planner.decoding import DRAFT_STEPS
from slimecp.planner.engine_cache import EngineCache, describes_engines, engine_flags, flag_number
from slimecp.planner.estimate import CUDA_CONTEXT, ENGINE_SHARE, GIB, engine_share, nccl_bytes
from slimecp.planner.hardware import gpu_of
from slimecp.planner.lengths import Demand

FP8_WEIGHTS = Change(0, {"sglang_quantization": "fp8"})
FP8_CACHE = Change(0, {"sglang_kv_cache_dtype": "fp8_e4m3"})
SPECULATION = Change(
    0,
    {
        "sglang_speculative_algorithm": "EAGLE",
        "sglang_speculative_num_steps": DRAFT_STEPS,
        "sglang_speculative_eagle_topk": 1,
        "sglang_speculative_num_draft_tokens": DRAFT_STEPS + 1,
    },
)
STALENESS = 4
_TRAINED_HEAD = Change(0, {"mtp_num_layers": 1, "enable_mtp_training": True})
_ENGINE_AT_WORK = 10 * GIB  # assumed, outside its share: activations, logits and CUDA graphs
_SPLITS = 8  # the trainer is offered each multiple of this fraction of the GPUs
_TIED_TO_WIDTH = {"tp_size", "tensor_parallel_size", "dp_size", "data_parallel_size", "attn_dp_size"}
_TIED_TO_WIDTH |= {"ep", "ep_size", "expert_parallel_size", "moe_dense_tp_size"}
_MOST_RATIO = 4.0


@dataclass(frozen=True)
class Placement:
    change: Change  # empty for the job's own
    engine_gpus: int  # that engines may take
    beside_trainer: int = 0  # of those, on a node of the trainer, if others are not


def are_familiar(config: Config, passed: dict[str, Any]) -> bool:
    """Whether the flags for SGLang are all such as the planner suggests, so that it can vouch for them."""
    suggested: list[dict[str, Any]] = [FP8_WEIGHTS.values, FP8_CACHE.values] * config.model.bf16
    suggested += [SPECULATION.values] * (config.architecture.mtp_layer is not None)
    known = {"sglang_mem_fraction_static"}  # `engine_share` checks it
    known.update(*(values for values in suggested if values.items() <= passed.items()))
    if flag_number(passed, "sglang_mamba_full_memory_ratio"):
        known.add("sglang_mamba_full_memory_ratio")
    return passed.keys() <= known


def starts_engines(config: Config) -> bool:
    """And flags alone describe them: a suggestion cannot edit --sglang-config."""
    return config.cluster.rollout_num_gpus > 0 and not (config.architecture.engine_problem or config.fleets.models)


def total_gpus(config: Config) -> int:
    """Flags that say nothing of engines give none for them."""
    if config.debug.debug_rollout_only:
        return config.cluster.rollout_num_gpus
    separate = describes_engines(config) and not config.cluster.colocate
    return config.world_size + config.cluster.rollout_num_gpus * separate


def own_placement(config: Config) -> Placement:
    return Placement(Change(), config.cluster.rollout_num_gpus)


def colocated(config: Config) -> Iterator[Placement]:
    """On all the GPUs, if the job is not that already."""
    cluster, streams = config.cluster, config.rollout.fully_async
    # slime's way to ask for a stream, by the rollout function's name, cannot be undone by a further flag.
    if not _may_move(config) or cluster.colocate or (streams and "fully_async" not in config.given):
        return
    gpus, trainer = _trainer_on(config, total_gpus(config))
    values = {"fully_async": False} if streams else {}
    values |= {key: True for key in ("offload_train", "offload_rollout") if key in config.given}
    yield Placement(Change(0, {"colocate": True, **values, **trainer, "rollout_num_gpus": gpus}), gpus)


def streaming(config: Config, demand: Demand, runs_ahead: bool) -> Iterator[Placement]:
    """One for each split of the GPUs. With `runs_ahead`, two batches are under way at once."""
    cluster, rollout, total = config.cluster, config.rollout, total_gpus(config)
    if not _may_move(config) or not (rollout.fully_async or config.hooks.rollout_function_path == BUILT_IN_ROLLOUT):
        return
    values: dict[str, Any] = {"colocate": False} if cluster.colocate else {}
    if config.given & {"offload", "offload_train", "offload_rollout"} and not rollout.fully_async:
        values |= {"offload_train": False, "offload_rollout": False}
    if not rollout.fully_async:
        values["fully_async"] = True
        values |= {} if "max_weight_staleness" in config.given else {"max_weight_staleness": STALENESS}
        values |= {"pause_generation_mode": "retract"} if rollout.pause_generation_mode == "abort" else {}
    if runs_ahead and "async_max_concurrent_samples" not in config.given:
        values["async_max_concurrent_samples"] = 2 * demand.kept * demand.group_size
    shares = (max(total * part // _SPLITS, 1) for part in range(1, _SPLITS))
    for gpus, trainer in dict(_trainer_on(config, share) for share in shares).items():
        if gpus < total:
            beside = -gpus % _node(config) * (total > _node(config))
            yield Placement(Change(0, values | trainer | {"rollout_num_gpus": total - gpus}), total - gpus, beside)


def _may_move(config: Config) -> bool:
    return starts_engines(config) and not config.debug.debug_rollout_only


def _node(config: Config) -> int:
    cluster = config.cluster
    return max(cluster.actor_num_gpus_per_node, cluster.num_gpus_per_node * (cluster.actor_num_nodes == 1))


def _trainer_on(config: Config, most: int) -> tuple[int, dict[str, Any]]:
    """As many of that many GPUs as make whole nodes, or a part of one."""
    nodes, per_node = max(most // _node(config), 1), min(most, _node(config))
    sizes = {"actor_num_nodes": nodes, "actor_num_gpus_per_node": per_node}
    return nodes * per_node, {key: size for key, size in sizes.items() if size != getattr(config.cluster, key)}


def widths(config: Config, placement: Placement) -> Iterator[Change]:
    """The GPUs in one engine, for a job that has been placed."""
    cluster, gpus = config.cluster, placement.engine_gpus
    own = cluster.rollout_num_gpus_per_engine
    if not starts_engines(config):
        yield Change()
        return
    others = [] if engine_flags(config).keys() & _TIED_TO_WIDTH or config.fleets.eval_num_gpus else [1, 2, 4, 8]
    node = math.gcd(cluster.num_gpus_per_node, _node(config))
    others = [size for size in others if node % size == 0 and splits_heads(config, size)]
    for size in dict.fromkeys([own, *others]):
        if size <= gpus and placement.beside_trainer % size == 0:
            values = {} if size == own else {"rollout_num_gpus_per_engine": size}
            # Left unsaid, separate engines get the GPUs of one.
            is_implied = "rollout_num_gpus" not in config.given and not cluster.colocate
            if gpus % size or (values and is_implied):
                values["rollout_num_gpus"] = gpus - gpus % size
            yield Change(0, values)


def trained_draft(config: Config) -> Change:
    """What the job lacks for engines that draft with a trained MTP head. Empty if it cannot have them."""
    flags = engine_flags(config)
    if not _may_move(config) or config.architecture.mtp_layer is None or config.engine.deterministic:
        return Change()
    if flags.get("speculative_algorithm", "EAGLE") not in ("EAGLE", "NEXTN") or "speculative_draft_model_path" in flags:
        return Change()
    declared = read_config_json(config.model_dir)
    if (declared.get("text_config") or declared).get("mtp_num_hidden_layers") == 0:
        return Change()
    if any(freezing_problems(_TRAINED_HEAD.applied_to(config))):
        return Change()
    lacking = [_TRAINED_HEAD] * (not config.mtp.enable_mtp_training)
    return Change.joined(lacking + [SPECULATION] * ("speculative_algorithm" not in flags))


def larger_share(config: Config, card: int) -> Change:
    """Of each card, for the weights and the cache."""
    cluster = config.cluster
    if not starts_engines(config) or (cluster.colocate and not (cluster.offload_train and cluster.offload_rollout)):
        return Change()
    others = _ENGINE_AT_WORK + (CUDA_CONTEXT + nccl_bytes(config)) * cluster.colocate
    share = min(int(20 * (1 - others / card)) / 20, ENGINE_SHARE)
    return Change(0, {"sglang_mem_fraction_static": share} if share > engine_share(config) else {})


def fp8(config: Config) -> Iterator[Change]:
    """What the job lacks and its cards and engines can take."""
    if not (starts_engines(config) and config.model.bf16):
        return
    if not has_fp8_weights(config) and not any(fp8_problems(FP8_WEIGHTS.applied_to(config))):
        yield FP8_WEIGHTS
    if not has_fp8_cache(config) and gpu_of(config).name != "A100":
        yield FP8_CACHE


def balanced_cache(config: Config, demand: Demand) -> Change:
    """Makes recurrent states and keys and values fill up together, at the expected lengths."""
    cache, evaluation = EngineCache.of(config), config.eval
    if not (starts_engines(config) and cache.state_bytes and cache.token_bytes):
        return Change()
    if max(evaluation.eval_max_response_len or 0, evaluation.eval_max_context_len or 0) > (
        config.rollout.rollout_max_context_len or config.rollout.rollout_max_response_len or 0
    ):
        return Change()  # a longer evaluation needs the room that the job leaves it
    tokens = demand.prompt / demand.group_size + demand.running_response
    ratio = min(max(round(cache.state_bytes / (cache.token_bytes * tokens), 2), 0.05), _MOST_RATIO)
    return Change(0, {"sglang_mamba_full_memory_ratio": ratio})
