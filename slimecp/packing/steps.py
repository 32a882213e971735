"""Cuts a rollout into optimizer steps, each step into micro-batches, and deals those to the data-parallel ranks."""

import logging
from collections.abc import Hashable, Sequence

import numpy as np

from slimecp.batch import MicroBatch, TrainSequence, TrainStep
from slimecp.config import Config
from slimecp.config.flops import forward_flops
from slimecp.config.pipeline import busiest_order
from slimecp.errors import JobError
from slimecp.memory.pieces import token_multiple
from slimecp.packing.balance import balanced_order
from slimecp.packing.bins import Bin, first_fit, partition_equal_counts, split_bins, spread_evenly, total
from slimecp.packing.sequences import SiblingSequence

logger = logging.getLogger(__name__)


def pack_rollout(sequences: Sequence[TrainSequence], config: Config) -> list[tuple[TrainStep, ...]]:
    """Each rank's share of every step.

    All ranks get the same number of micro-batches, unless a step has too few sequences for that within the token
    budget. Then the counts differ by one, and no rank is left without; under expert parallelism an empty micro-batch
    makes up the difference.
    """
    units, size = _units(sequences), config.rollout.global_batch_size
    if len(units) < size:
        raise JobError(f"the rollout gave {len(units)} samples, fewer than one step of --global-batch-size {size}")
    if len(units) % size and len(units) != config.rollout.samples_per_rollout:  # else it was announced at start
        logger.warning("Dropping %d of %d samples, which do not fill a step of %d", len(units) % size, len(units), size)
    _warn_of_oversize(sequences, config)
    steps = [_pack_step(units[start : start + size], config) for start in range(0, len(units) - size + 1, size)]
    return list(zip(*steps, strict=True))


def pack_validation(sequences: Sequence[TrainSequence], config: Config) -> list[TrainStep]:
    """Each rank's share of any number of sequences, in micro-batches no larger than training's. It may be empty."""
    return _pack_step(_units(sequences), config)


def _units(sequences: Sequence[TrainSequence]) -> list[list[TrainSequence]]:
    """What counts as one sample of the batch: a sequence, or all the siblings of one generator call."""
    units: dict[Hashable, list[TrainSequence]] = {}
    for position, sequence in enumerate(sequences):
        key = ("siblings", sequence.rollout_id) if isinstance(sequence, SiblingSequence) else position
        units.setdefault(key, []).append(sequence)
    return list(units.values())


def _pack_step(units: list[list[TrainSequence]], config: Config) -> list[TrainStep]:
    sequences = [sequence for unit in units for sequence in unit]
    lengths = [len(sequence.tokens) for sequence in sequences]
    flops = [forward_flops(config.architecture, len(each.tokens), each.response_length) for each in sequences]
    shares = _deal_then_pack(lengths, flops, config) if config.parallel.balance_by_flops else None
    shares = shares or _pack_then_deal(lengths, flops, config)
    token_count = sum(max(1, int(np.count_nonzero(sequence.loss_mask))) for sequence in sequences)
    steps = []
    for share in _in_running_order(shares, flops, config):
        balanced = (_balanced(members, lengths, config) for members in share)
        batches = tuple(MicroBatch(tuple(sequences[item] for item in members)) for members in balanced)
        steps.append(TrainStep(batches, len(units), token_count))
    return steps


def _pack_then_deal(lengths: list[int], flops: list[int], config: Config) -> list[list[Bin]]:
    ranks = config.data_parallel_size
    bins = _pack(list(range(len(lengths))), lengths, config)
    bins = split_bins(bins, lengths, len(bins) + -len(bins) % ranks)
    if not config.parallel.balance_data:
        return [bins[rank::ranks] for rank in range(ranks)]
    shares = partition_equal_counts([total(members, flops) for members in bins], ranks)
    return [[bins[number] for number in share] for share in shares]


def _deal_then_pack(lengths: list[int], flops: list[int], config: Config) -> list[list[Bin]] | None:
    """Single sequences balance more finely. None if a rank gets too few to match the others' micro-batch count."""
    dealt = spread_evenly(range(len(flops)), flops, config.data_parallel_size)
    shares = [_pack(items, lengths, config) for items in dealt]
    count = max(map(len, shares))
    return [split_bins(bins, lengths, count) for bins in shares] if min(map(len, dealt)) >= count else None


def _pack(items: list[int], lengths: list[int], config: Config) -> list[Bin]:
    budget, size = _token_budget(config), config.parallel.micro_batch_size
    if budget is None:
        return [items[start : start + size] for start in range(0, len(items), size)]
    return [[items[position] for position in members] for members in first_fit([lengths[i] for i in items], budget)]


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


def _balanced(members: Bin, lengths: list[int], config: Config) -> Bin:
    sizes = [lengths[item] for item in members]
    return [members[n] for n in balanced_order(sizes, config.parallel.context_parallel_size, token_multiple(config))]


def _token_budget(config: Config) -> int | None:
    split = config.parallel
    if split.use_dynamic_batch_size and split.max_tokens_per_gpu:
        return split.max_tokens_per_gpu * split.context_parallel_size
    return None


def _warn_of_oversize(sequences: Sequence[TrainSequence], config: Config) -> None:
    budget = _token_budget(config)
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
