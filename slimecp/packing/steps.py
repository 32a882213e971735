"""Cuts a rollout into optimizer steps, each step into micro-batches, and deals those to the data-parallel ranks."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from slimecp.batch import MicroBatch, TrainSequence, TrainStep
from slimecp.config import Config
from slimecp.episodes import by_episode
from slimecp.errors import JobError
from slimecp.packing.balance import balanced_order
from slimecp.packing.bins import Bin, first_fit, partition_equal_counts, split_bins, spread_evenly, total
from slimecp.packing.bundles import Bundle, Bundler
from slimecp.planner.budget import least_micro_batches, packing_budget
from slimecp.planner.pieces import token_multiple
from slimecp.planner.pipeline import busiest_order
from slimecp.planner.workload import token_budget

logger = logging.getLogger(__name__)


def pack_rollout(
    sequences: Sequence[TrainSequence], config: Config, capacity: int | None = None
) -> list[tuple[TrainStep, ...]]:
    """Each rank's share of every step. Without a card's `capacity` in bytes, the planned context is taken to fit.

    All ranks get the same number of micro-batches, unless a step has too few bundles for that within the token
    budget. Then the counts differ by one, and no rank is left without; under expert parallelism an empty micro-batch
    makes up the difference.
    """
    units, size = by_episode(sequences), config.rollout.global_batch_size
    if len(units) < size:
        raise JobError(f"the rollout gave {len(units)} samples, fewer than one step of --global-batch-size {size}")
    if len(units) % size and len(units) != config.rollout.samples_per_rollout:  # else it was announced at start
        logger.warning("Dropping %d of %d samples, which do not fill a step of %d", len(units) % size, len(units), size)
    _warn_of_oversize(sequences, config)
    budget = packing_budget(config, capacity)
    steps = [_pack_step(units[start : start + size], config, budget) for start in range(0, len(units) - size + 1, size)]
    return list(zip(*steps, strict=True))


def pack_validation(sequences: Sequence[TrainSequence], config: Config, capacity: int | None = None) -> list[TrainStep]:
    """Each rank's share of any number of sequences, in micro-batches no larger than training's. It may be empty."""
    return _pack_step(by_episode(sequences), config, packing_budget(config, capacity))


def _pack_step(units: list[list[TrainSequence]], config: Config, budget: int | None) -> list[TrainStep]:
    sequences = [sequence for unit in units for sequence in unit]
    bundler = Bundler(sequences, config, budget)
    bundles = bundler.bundles()
    # A few large packs, dealt whole, would load the ranks less evenly than their samples did one by one.
    deals_first = config.parallel.balance_by_flops or config.chooses_budget
    while True:
        shares = _deal_then_pack(bundles, config, budget) if deals_first else None
        shares = shares or _pack_then_deal(bundles, config, budget)
        overflowing = [members for share in shares for members in share if bundler.overflows(_items(members, bundles))]
        if not (untied := {number for members in overflowing for number in members if bundles[number].items[1:]}):
            break
        kept = [bundle for number, bundle in enumerate(bundles) if number not in untied]
        bundles = sorted(kept + bundler.singles(_items(untied, bundles)), key=lambda bundle: min(bundle.items))
    token_count = sum(max(1, int(np.count_nonzero(sequence.loss_mask))) for sequence in sequences)
    steps = []
    for share in _in_running_order(shares, [bundle.flops for bundle in bundles], config):
        batches = tuple(_balanced(bundler.trees(_items(members, bundles)), config) for members in share)
        steps.append(TrainStep(batches, len(units), token_count))
    return steps


def _items(members: Iterable[int], bundles: list[Bundle]) -> list[int]:
    return [item for number in members for item in bundles[number].items]


def _pack_then_deal(bundles: list[Bundle], config: Config, budget: int | None) -> list[list[Bin]]:
    ranks, flops = config.data_parallel_size, [bundle.flops for bundle in bundles]
    bins = _pack(list(range(len(bundles))), bundles, config, budget)
    bins = split_bins(bins, [bundle.tokens for bundle in bundles], len(bins) + -len(bins) % ranks)
    if not (config.parallel.balance_data or config.chooses_budget):
        return [bins[rank::ranks] for rank in range(ranks)]
    shares = partition_equal_counts([total(members, flops) for members in bins], ranks)
    return [[bins[number] for number in share] for share in shares]


def _deal_then_pack(bundles: list[Bundle], config: Config, budget: int | None) -> list[list[Bin]] | None:
    """Single bundles balance more finely. None if a rank gets too few to match the others' micro-batch count."""
    dealt = spread_evenly(range(len(bundles)), [bundle.flops for bundle in bundles], config.data_parallel_size)
    shares = [_pack(numbers, bundles, config, budget) for numbers in dealt]
    count, tokens = max(map(len, shares)), [bundle.tokens for bundle in bundles]
    if (most := min(map(len, dealt))) < count:
        return None
    count = max(count, min(most, least_micro_batches(config, sum(tokens) // len(dealt))))
    return [split_bins(bins, tokens, count) for bins in shares]


def _pack(numbers: list[int], bundles: list[Bundle], config: Config, budget: int | None) -> list[Bin]:
    sizes = [bundles[number].tokens if budget else len(bundles[number].items) for number in numbers]
    bins = first_fit(sizes, budget or config.parallel.micro_batch_size)
    return [[numbers[position] for position in members] for members in bins]


def _in_running_order(shares: list[list[Bin]], flops: list[int], config: Config) -> list[list[Bin]]:
    if config.parallel.expert_model_parallel_size > 1:
        return _in_lockstep(shares, flops, config)
    return [[share[n] for n in _order([total(members, flops) for members in share], config)] for share in shares]


def _in_lockstep(shares: list[list[Bin]], flops: list[int], config: Config) -> list[list[Bin]]:
    """Ranks that share experts meet in every micro-batch, so they run equally many, and their dearest together."""
    count = max(map(len, shares))
    levelled = [share + [[] for _ in range(count - len(share))] for share in shares]
    falling = [sorted(share, key=lambda members: -total(members, flops)) for share in levelled]
    slowest = [max(total(members, flops) for members in together) for together in zip(*falling, strict=True)]
    order = _order(slowest, config)
    return [[share[n] for n in order] for share in falling]


def _order(costs: list[int], config: Config) -> Sequence[int]:
    return busiest_order(costs, config.stage_layers) if len(config.stage_layers) > 1 else range(len(costs))


def _balanced(trees: list[list[TrainSequence]], config: Config) -> MicroBatch:
    """A prefix with its branches costs attention about what one sample of that many tokens would."""
    sizes = [sum(len(each.tokens) - each.shared_prefix for each in tree) for tree in trees]
    order = balanced_order(sizes, config.parallel.context_parallel_size, token_multiple(config))
    return MicroBatch(tuple(sequence for number in order for sequence in trees[number]))


def _warn_of_oversize(sequences: Sequence[TrainSequence], config: Config) -> None:
    budget = token_budget(config)
    if budget and (oversize := [sequence for sequence in sequences if len(sequence.tokens) > budget]):
        longest = max(oversize, key=lambda sequence: len(sequence.tokens))
        logger.warning(
            "%d samples exceed the budget of %d tokens (--max-tokens-per-gpu x CP), so each gets a micro-batch to "
            "itself; the longest is sample %d, with %d tokens",
            len(oversize),
            budget,
            longest.index,
            len(longest.tokens),
        )
