"""The cheapest flag changes that bring a job's peak under a limit. None of them shortens the context.

Costs are rough percentages of step time. They only put the suggestions in order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from slimecp.config import Config
from slimecp.config.checks import training_problems
from slimecp.config.flags import flags_of
from slimecp.config.job import FLAGS, SECTIONS
from slimecp.config.layout_checks import layout_problems
from slimecp.memory.estimate import Estimator
from slimecp.memory.pieces import HEAD_TILES
from slimecp.memory.workload import token_budget

_MOST_SUGGESTIONS = 4
_MOST_PER_LAYOUT = 3
_MOST_DOUBLINGS = 6  # of the number of GPUs
_MOST_STAGES = 16
_MOST_CONTEXT_RANKS = 512
_COST_OF_DOUBLING = {
    "tensor_model_parallel_size": 12,
    "pipeline_model_parallel_size": 16,
    "context_parallel_size": 10,
    "expert_model_parallel_size": 6,
}
_COST_OF_TWICE_THE_GPUS = 200
_FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
_LEAN_MOMENTS = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}
_SECTION_OF = {item.key: name for name, section in SECTIONS.items() for item in flags_of(section)}


@dataclass(frozen=True)
class Suggestion:
    flags: str  # to append to the command line
    peak: int


@dataclass(frozen=True)
class _Change:
    cost: float = 0
    values: dict[str, Any] = field(default_factory=dict)  # by flag attribute

    @classmethod
    def joined(cls, changes: Sequence["_Change"]) -> "_Change":
        return cls(sum(each.cost for each in changes), {k: v for each in changes for k, v in each.values.items()})

    def applied_to(self, config: Config) -> Config:
        by_section: dict[str, dict[str, Any]] = {}
        for key, value in self.values.items():
            by_section.setdefault(_SECTION_OF[key], {})[key] = value
        return replace(config, **{name: replace(getattr(config, name), **new) for name, new in by_section.items()})

    @property
    def flags(self) -> str:
        return " ".join(FLAGS[key].name + ("" if value is True else f" {value}") for key, value in self.values.items())


def suggest(config: Config, context_len: int, estimator: Estimator, limit: int) -> list[Suggestion]:
    """Cheapest first. Each is enough by itself."""
    found: list[tuple[_Change, int]] = []
    for doublings in range(_MOST_DOUBLINGS + 1):
        for layout in sorted(_layouts(config, doublings), key=lambda change: change.cost):
            if len(found) == _MOST_SUGGESTIONS and layout.cost >= found[-1][0].cost:
                break
            changes = _enough(config, layout, context_len, estimator, limit)
            for _, (change, peak) in zip(range(1 if layout.values else _MOST_PER_LAYOUT), changes, strict=False):
                extras = change.values.items() - layout.values.items()
                # A dearer layout is worth naming only if it spares something that the cheaper ones need.
                if not any(_settings(other).items() <= extras for other, _ in found):
                    found = sorted([*found, (change, peak)], key=lambda pair: pair[0].cost)[:_MOST_SUGGESTIONS]
        if doublings and found:
            break
    return [Suggestion(_keeping_the_batch(config, change).flags, peak) for change, peak in found]


def _settings(change: _Change) -> dict[str, Any]:
    layout = (*_COST_OF_DOUBLING, "actor_num_nodes", "actor_num_gpus_per_node", "sequence_parallel")
    return {key: value for key, value in change.values.items() if key not in (*layout, "max_tokens_per_gpu")}


def _enough(
    config: Config, layout: _Change, context_len: int, estimator: Estimator, limit: int
) -> Iterator[tuple[_Change, int]]:
    """The layout with each least set of other settings that is enough, cheapest first."""
    arranged = layout.applied_to(config)
    if any(layout_problems(arranged)) or any(training_problems(arranged)):
        return
    levers = [[_Change(), *steps] for steps in _levers(arranged, context_len) if steps]
    utmost = [steps[-1] for steps in levers]

    def fits(changes: list[_Change]) -> bool:
        return estimator.peak(_Change.joined(changes).applied_to(arranged), context_len) <= limit

    if not fits(utmost):
        return
    for index, steps in enumerate(levers):  # a step that fails with all else at its utmost need not be tried again
        while len(steps) > 1 and not fits([*utmost[:index], steps[0], *utmost[index + 1 :]]):
            del steps[0]
    enough: list[tuple[int, ...]] = []
    positions = product(*(range(len(steps)) for steps in levers))
    for position in sorted(positions, key=lambda at: sum(steps[i].cost for steps, i in zip(levers, at, strict=True))):
        if any(all(now >= then for now, then in zip(position, earlier, strict=True)) for earlier in enough):
            continue
        change = _Change.joined([layout, *(steps[i] for steps, i in zip(levers, position, strict=True))])
        if (peak := estimator.peak(change.applied_to(config), context_len)) <= limit:
            enough.append(position)
            yield change, peak


def _levers(config: Config, context_len: int) -> Iterator[list[_Change]]:
    """Settings that leave the layout alone. The steps of each save more and cost more in turn."""
    parallel, cluster, optimizer = config.parallel, config.cluster, config.optimizer
    if parallel.tensor_model_parallel_size > 1 and not parallel.sequence_parallel:
        yield [_Change(0.1, {"sequence_parallel": True})]
    if parallel.log_probs_chunk_size > (tile_tokens := HEAD_TILES["cuda"][0]):
        yield [_Change(0.2, {"log_probs_chunk_size": tile_tokens})]
    yield list(_smaller_micro_batches(config, context_len))
    if parallel.recompute_granularity is None:
        yield [_Change(5, {"recompute_granularity": "selective"}), _Change(33, _FULL_RECOMPUTE)]
    elif (parallel.recompute_method, parallel.recompute_num_layers) != ("uniform", 1):
        yield [_Change(1 if parallel.recompute_method == "uniform" else 28, _FULL_RECOMPUTE)]
    if not optimizer.optimizer_cpu_offload:
        yield [_Change(14, {"optimizer_cpu_offload": True})]
        if "fp32" in (optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype):
            yield [_Change(8, _LEAN_MOMENTS)]
    if cluster.colocate:
        for key in ("offload_train", "offload_rollout"):
            if not getattr(cluster, key):
                yield [_Change(6, {key: True})]
        size, heads = cluster.rollout_num_gpus_per_engine, config.architecture.heads
        wider = [n for n in (2, 4, 8) if size < n <= cluster.num_gpus_per_node and cluster.rollout_num_gpus % n == 0]
        yield [_Change(5 * math.log2(n / size), {"rollout_num_gpus_per_engine": n}) for n in wider if heads % n == 0]
    if cluster.update_weight_buffer_size > (usual := FLAGS["update_weight_buffer_size"].default):
        yield [_Change(0.3, {"update_weight_buffer_size": usual})]


def _smaller_micro_batches(config: Config, context_len: int) -> Iterator[_Change]:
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
            yield _Change(math.log2(current / size), {key: size})


def _layouts(config: Config, doublings: int) -> Iterator[_Change]:
    """Ways to split the model over that many doublings of its GPUs. Some may not be legal."""
    cluster, parallel, moe = config.cluster, config.parallel, config.architecture.moe
    nodes, per_node = cluster.actor_num_nodes, cluster.actor_num_gpus_per_node
    for _ in range(doublings):
        fills_node = nodes == 1 and 2 * per_node <= cluster.num_gpus_per_node
        nodes, per_node = (1, 2 * per_node) if fills_node else (2 * nodes, per_node)
    world = nodes * per_node
    current = {key: getattr(parallel, key) for key in _COST_OF_DOUBLING}
    now_tp, now_pp, now_cp, now_ep = current.values()
    within_node = min(per_node, config.architecture.heads)  # TP is too talkative to leave a node
    for tp in _divisors(world, max(within_node, now_tp)):
        for pp in _divisors(world // tp, max(_MOST_STAGES, now_pp)):
            expert_splits = _divisors(world // pp, moe.experts) if moe else [1]
            for cp, ep in product(_divisors(world // tp // pp, max(_MOST_CONTEXT_RANKS, now_cp)), expert_splits):
                if ep < min(now_ep, expert_splits[-1]):
                    continue
                sizes = {key: size for key, size in zip(current, (tp, pp, cp, ep), strict=True) if size != current[key]}
                cost = sum(_COST_OF_DOUBLING[key] * abs(math.log2(size / current[key])) for key, size in sizes.items())
                gpus = {"actor_num_nodes": nodes, "actor_num_gpus_per_node": per_node}
                values = {key: count for key, count in gpus.items() if count != getattr(cluster, key)} | sizes
                if tp > 1 and tp != now_tp and not parallel.sequence_parallel:
                    values["sequence_parallel"] = True
                if (budget := token_budget(config)) and cp != now_cp:
                    values["max_tokens_per_gpu"] = -(-budget // cp)  # so that micro-batches stay as they are
                yield _Change(cost + _COST_OF_TWICE_THE_GPUS * doublings, values)


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _keeping_the_batch(config: Config, change: _Change) -> _Change:
    """By default a step has micro-batch size x DP samples, and saving memory must not change what is learnt."""
    changed = change.applied_to(config)
    before, after = (each.parallel.micro_batch_size * each.data_parallel_size for each in (config, changed))
    chosen = config.given & {"global_batch_size", "num_steps_per_rollout"}
    if before != after and "rollout_batch_size" in config.given and not chosen:
        return _Change(change.cost, change.values | {"global_batch_size": config.rollout.global_batch_size})
    return change
