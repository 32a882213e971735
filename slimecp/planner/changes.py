"""The flag changes that the planner may propose: other layouts, and settings that save memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from slimecp.blocks import Mixer, Moe
from slimecp.blocks.mtp import with_mtp
from slimecp.config import Config
from slimecp.config.flags import flags_of
from slimecp.config.job import FLAGS, SECTIONS
from slimecp.config.passthrough import SERVER_PREFIX, passthrough_tokens, split_passthrough
from slimecp.planner.pieces import HEAD_TILES
from slimecp.planner.workload import token_budget

_MOST_TENSOR_RANKS = 16
_MOST_STAGES = 16
_MOST_CONTEXT_RANKS = 512
_SIZES = tuple(f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "context", "expert_model"))
_FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
_LEAN_MOMENTS = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}
_SECTION_OF = {item.key: name for name, section in SECTIONS.items() for item in flags_of(section)}
_OFFLOADS = ("offload_train", "offload_rollout")
AUTO_RECOMPUTE = {"recompute_granularity": "auto"}


@dataclass(frozen=True)
class Change:
    cost: float = 0  # a rough percentage of step time, for the order in which settings are tried
    values: dict[str, Any] = field(default_factory=dict)  # by flag attribute

    @classmethod
    def joined(cls, changes: Sequence["Change"]) -> "Change":
        return cls(sum(each.cost for each in changes), {k: v for each in changes for k, v in each.values.items()})

    def applied_to(self, config: Config) -> Config:
        """As if the flags were appended, but unchecked, and many times as fast as parsing."""
        values, by_section = self.values, defaultdict[str, dict[str, Any]](dict)
        if "colocate" in values:
            values = {key: values["colocate"] for key in _OFFLOADS if key not in config.given} | values
        for key in values.keys() & FLAGS.keys():
            by_section[_SECTION_OF[key]][key] = values[key]
        if passed := [word for key in values if key not in FLAGS for word in _words(key, values[key])]:
            merged = split_passthrough([*config.engine.server_args, *passed], ())[1]
            by_section["engine"]["server_args"] = passthrough_tokens(merged, SERVER_PREFIX)
        changed = {name: replace(getattr(config, name), **new) for name, new in by_section.items()}
        if values.get("mtp_num_layers"):
            changed["known_architecture"] = with_mtp(config.architecture)
        return replace(config, given=config.given | (self.values.keys() & FLAGS.keys()), **changed)

    @property
    def flags(self) -> str:
        return " ".join(word for key, value in self.values.items() for word in _words(key, value))


def _words(key: str, value: Any) -> list[str]:
    name = FLAGS[key].name if key in FLAGS else "--" + key.replace("_", "-")
    if isinstance(value, bool):
        return [name if value else "--no-" + name[2:]]
    return [name, *map(str, value if isinstance(value, tuple) else (value,))]


def levers(config: Config, context_len: int) -> Iterator[list[Change]]:
    """Settings that leave the layout alone. The steps of each save more and cost more in turn."""
    parallel, cluster, optimizer = config.parallel, config.cluster, config.optimizer
    if parallel.tensor_model_parallel_size > 1 and not parallel.sequence_parallel:
        yield [Change(0.1, {"sequence_parallel": True})]
    if parallel.log_probs_chunk_size > (tile_tokens := HEAD_TILES["cuda"][0]):
        yield [Change(0.2, {"log_probs_chunk_size": tile_tokens})]
    yield list(_smaller_micro_batches(config, context_len))
    # `auto` fits wherever `full` does, but fills the card: only `full` lowers a peak that was planned to fit.
    if parallel.recompute_granularity == "auto":
        yield [Change(15, _FULL_RECOMPUTE)]
    elif (parallel.recompute_method, parallel.recompute_num_layers) != ("uniform", 1):
        yield [Change(5, AUTO_RECOMPUTE), Change(20, _FULL_RECOMPUTE)]
    if not optimizer.optimizer_cpu_offload:
        yield [Change(14, {"optimizer_cpu_offload": True})]
        if "fp32" in (optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype):
            yield [Change(8, _LEAN_MOMENTS)]
    if cluster.colocate:
        for key in _OFFLOADS:
            if not getattr(cluster, key):
                yield [Change(6, {key: True})]
        size = cluster.rollout_num_gpus_per_engine
        wider = [n for n in (2, 4, 8) if size < n <= cluster.num_gpus_per_node and cluster.rollout_num_gpus % n == 0]
        wider = [n for n in wider if not config.fleets.models and splits_heads(config, n)]
        yield [Change(5 * math.log2(n / size), {"rollout_num_gpus_per_engine": n}) for n in wider]
    if cluster.update_weight_buffer_size > (usual := FLAGS["update_weight_buffer_size"].default):
        yield [Change(0.3, {"update_weight_buffer_size": usual})]


def wider_engines(config: Config) -> Iterator[Change]:
    """The engines as they are, and then on ever more GPUs each. Separate engines get the GPUs that one needs."""
    yield Change()
    cluster = config.cluster
    for size in () if config.fleets.models else (2, 4, 8, 16, 32):
        whole_nodes = size <= cluster.num_gpus_per_node or size % cluster.num_gpus_per_node == 0
        if size <= cluster.rollout_num_gpus_per_engine or not splits_heads(config, size) or not whole_nodes:
            continue
        values: dict[str, Any] = {"rollout_num_gpus_per_engine": size}
        if missing := -cluster.rollout_num_gpus % size:
            values["rollout_num_gpus"] = cluster.rollout_num_gpus + missing
        if not (missing and cluster.colocate):
            yield Change(0, values)


def splits_heads(config: Config, engine_gpus: int) -> bool:
    mixers = (spec for spec in config.architecture.specs if isinstance(spec, Mixer))
    return not any(problem for mixer in mixers for problem in mixer.split_problems(engine_gpus, 1))


def _smaller_micro_batches(config: Config, context_len: int) -> Iterator[Change]:
    parallel = config.parallel
    if token_budget(config):
        tokens, least = parallel.max_tokens_per_gpu or 0, -(-context_len // parallel.context_parallel_size)
        key, sizes = "max_tokens_per_gpu", [max(tokens >> n, least) for n in range(1, 5)] + [least]
        current = tokens
    else:
        current = parallel.micro_batch_size
        key, sizes = "micro_batch_size", [current >> n for n in range(1, 5) if current % (1 << n) == 0] + [1]
    for size in dict.fromkeys(sizes):
        if size < current:
            yield Change(math.log2(current / size), {key: size})


def layouts(config: Config, doublings: int) -> Iterator[Change]:
    """Ways to split the model over that many doublings of its GPUs. Some may not be legal."""
    cluster, parallel, moe = config.cluster, config.parallel, config.architecture.find(Moe)
    nodes, per_node = cluster.actor_num_nodes, cluster.actor_num_gpus_per_node
    for _ in range(doublings):
        fills_node = nodes == 1 and 2 * per_node <= cluster.num_gpus_per_node
        nodes, per_node = (1, 2 * per_node) if fills_node else (2 * nodes, per_node)
    world = nodes * per_node
    current = {key: getattr(parallel, key) for key in _SIZES}
    now_tp, now_pp, now_cp, now_ep = current.values()
    within_node = min(per_node, _MOST_TENSOR_RANKS)  # TP is too talkative to leave a node
    for tp in _divisors(world, max(within_node, now_tp)):
        for pp in _divisors(world // tp, max(_MOST_STAGES, now_pp)):
            expert_splits = _divisors(world // pp, moe.shape.experts) if moe else [1]
            for cp, ep in product(_divisors(world // tp // pp, max(_MOST_CONTEXT_RANKS, now_cp)), expert_splits):
                if ep < min(now_ep, expert_splits[-1]):
                    continue
                sizes = {key: size for key, size in zip(current, (tp, pp, cp, ep), strict=True) if size != current[key]}
                gpus = {"actor_num_nodes": nodes, "actor_num_gpus_per_node": per_node}
                values = {key: count for key, count in gpus.items() if count != getattr(cluster, key)} | sizes
                if tp > 1 and tp != now_tp and not parallel.sequence_parallel:
                    values["sequence_parallel"] = True
                if (budget := token_budget(config)) and cp != now_cp:
                    values["max_tokens_per_gpu"] = -(-budget // cp)  # so that micro-batches stay as they are
                yield Change(0, values)


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def keeping_the_batch(config: Config, change: Change) -> Change:
    """By default a step has micro-batch size x DP samples, and saving memory must not change what is learnt."""
    changed = change.applied_to(config)
    before, after = (each.parallel.micro_batch_size * each.data_parallel_size for each in (config, changed))
    chosen = config.given & {"global_batch_size", "num_steps_per_rollout"}
    if before != after and "rollout_batch_size" in config.given and not chosen:
        return Change(change.cost, change.values | {"global_batch_size": config.rollout.global_batch_size})
    return change
