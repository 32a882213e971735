"""Reduces samples to compact training sequences."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from slimecp.batch import TrainSequence
from slimecp.config import Config
from slimecp.errors import JobError
from slimecp.packing.columns import as_list, check_length, read_columns
from slimecp.packing.rewards import finite_reward, normalize_rewards, raw_reward
from slimecp.sample import Sample


@dataclass(frozen=True)
class SiblingSequence(TrainSequence):
    """One of the sequences that a generator returned together. They count as one sample of the batch."""

    rollout_id: int = 0


def to_sequences(
    samples: Sequence[Sample], config: Config, rewards: tuple[Sequence[float], Sequence[float]] | None = None
) -> list[TrainSequence]:
    """`rewards` is a plugin's (raw, normalised) pair, which replaces group normalisation."""
    if rewards is None:
        raw = [raw_reward(sample, config) for sample in samples]
        rewards = raw, normalize_rewards(samples, raw, config)
    if any(len(values) != len(samples) for values in rewards):
        raise JobError(f"got {len(rewards[0])} raw and {len(rewards[1])} final rewards for {len(samples)} samples")
    sequences = [_sequence(*row, config) for row in zip(samples, *rewards, strict=True)]
    pooled: Counter[int] = Counter()
    for sequence in sequences:
        if isinstance(sequence, SiblingSequence):
            pooled[sequence.rollout_id] += sequence.mask_total
    return [
        replace(sequence, mask_total=pooled[sequence.rollout_id]) if isinstance(sequence, SiblingSequence) else sequence
        for sequence in sequences
    ]


def _sequence(sample: Sample, raw: float, reward: float, config: Config) -> TrainSequence:
    try:
        tokens = _tokens(sample, config.architecture.vocab_size)
        mask = _loss_mask(sample)
        columns = read_columns(sample, config)
    except ValueError as error:
        raise JobError(f"sample {sample.index}: {error}") from None
    sequence = TrainSequence(
        tokens=tokens,
        loss_mask=mask,
        mask_total=int(np.count_nonzero(mask)),
        reward=finite_reward(reward, sample),
        raw_reward=finite_reward((sample.metadata or {}).get("raw_reward", raw), sample),
        truncated=sample.status == Sample.Status.TRUNCATED,
        index=sample.index or 0,
        columns=columns,
    )
    return sequence if sample.rollout_id is None else SiblingSequence(**vars(sequence), rollout_id=sample.rollout_id)


# A rollout can hold 10^8 tokens, and converting its lists is nearly all of the work here. `array` and `bytearray`
# read a list several times as fast as numpy does.


def _tokens(sample: Sample, vocab_size: int) -> NDArray[np.int32]:
    if not 0 <= sample.response_length < len(sample.tokens):
        raise ValueError(
            f"tokens has {len(sample.tokens)} entries, but must hold a prompt and then "
            f"response_length={sample.response_length}"
        )
    packed = array("I")
    try:
        packed.fromlist(as_list(sample.tokens))
    except (TypeError, OverflowError):
        raise ValueError("tokens must be a flat list of token ids") from None
    tokens = np.frombuffer(packed, np.uint32)
    if (largest := tokens.max()) >= vocab_size:
        raise ValueError(f"token {largest} is outside the model's vocabulary of {vocab_size}")
    return tokens.view(np.int32)


def _loss_mask(sample: Sample) -> NDArray[np.bool_]:
    if sample.loss_mask is not None:
        check_length("loss_mask", sample.loss_mask, sample)
    if sample.remove_sample or sample.loss_mask is None:
        return np.full(sample.response_length, not sample.remove_sample)
    values = as_list(sample.loss_mask)
    try:
        mask = np.frombuffer(bytearray(values), np.uint8)
    except (TypeError, ValueError):  # such as 1.0
        mask = np.array([value if value in (0, 1) else 2 for value in values], np.uint8)
    if mask.max(initial=0) > 1:
        raise ValueError("loss_mask may hold only 0 and 1")
    return mask.view(np.bool_)
