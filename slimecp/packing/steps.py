"""Cuts a rollout into optimizer steps, each step into micro-batches, and deals those to the data-parallel ranks."""

import logging
from collections.abc import Hashable, Sequence

import numpy as np

from slimecp.batch import MicroBatch, TrainSequence, TrainStep
from slimecp.config import Config
from slimecp.config.flops import forward_flops
from slimecp.errors import JobError
from slimecp.packing.bins import Bin, first_fit, partition_equal_counts, split_bins, spread_evenly, total
from slimecp.packing.sequences import SiblingSequence

logger = logging.getLogger(__name__)


def pack_rollout(sequences: Sequence[TrainSequence], config: Config) -> list[tuple[TrainStep, ...]]:
    """Each rank's share of every step.

    All ranks get the same number of micro-batches, unless a step has too few sequences for that within the token
    budget. Then the counts differ by one, and no rank is left without.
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
    bins = _micro_batches(lengths, flops, config)
    ranks = config.data_parallel_size
    if config.parallel.balance_data:
        shares = partition_equal_counts([total(members, flops) for members in bins], ranks)
    else:
        shares = [list(range(rank, len(bins), ranks)) for rank in range(ranks)]
    batches = [MicroBatch(tuple(sequences[item] for item in members)) for members in bins]
    token_count = sum(max(1, int(np.count_nonzero(sequence.loss_mask))) for sequence in sequences)
    return [TrainStep(tuple(batches[number] for number in share), len(units), token_count) for share in shares]


def _micro_batches(lengths: list[int], flops: list[int], config: Config) -> list[Bin]:
    ranks, budget = config.data_parallel_size, _token_budget(config)
    if budget is None:
        size = config.parallel.micro_batch_size
        bins = [list(range(start, min(start + size, len(lengths)))) for start in range(0, len(lengths), size)]
    else:
        bins = first_fit(lengths, budget)
    count = _round_up(len(bins), ranks)
    if budget is None or not config.parallel.balance_by_flops:
        return split_bins(bins, lengths, count)
    while True:  # even FLOPs can take more micro-batches than tight packing, since the budget still holds
        bins = spread_evenly(flops, min(count, len(lengths)))
        if all(len(members) == 1 or total(members, lengths) <= budget for members in bins):
            return bins
        count = _round_up(count + 1 + count // 16, ranks)


def _token_budget(config: Config) -> int | None:
    split = config.parallel
    if split.use_dynamic_batch_size and split.max_tokens_per_gpu:
        return split.max_tokens_per_gpu * split.context_parallel_size
    return None


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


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
