"""Reduces samples to compact training sequences."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slimecp.batch import TrainSequence
from slimecp.config import Config
from slimecp.errors import JobError
from slimecp.packing.columns import read_columns
from slimecp.packing.fields import finite, loss_mask, token_ids
from slimecp.packing.rewards import normalize_rewards, raw_reward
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
        raw = [_naming_the_sample(raw_reward, sample, config) for sample in samples]
        rewards = raw, normalize_rewards(samples, raw, config)
    if any(len(values) != len(samples) for values in rewards):
        raise JobError(f"got {len(rewards[0])} raw and {len(rewards[1])} final rewards for {len(samples)} samples")
    sequences = [_naming_the_sample(_sequence, *row, config) for row in zip(samples, *rewards, strict=True)]
    pooled: Counter[int] = Counter()
    for sequence in sequences:
        if isinstance(sequence, SiblingSequence):
            pooled[sequence.rollout_id] += sequence.mask_total
    return [
        replace(sequence, mask_total=pooled[sequence.rollout_id]) if isinstance(sequence, SiblingSequence) else sequence
        for sequence in sequences
    ]


def _sequence(sample: Sample, raw: float, reward: float, config: Config) -> TrainSequence:
    tokens, mask = token_ids(sample, config.architecture.vocab_size), loss_mask(sample)
    sequence = TrainSequence(
        tokens=tokens,
        loss_mask=mask,
        mask_total=int(np.count_nonzero(mask)),
        reward=finite("the reward", reward),
        raw_reward=finite("the reward", (sample.metadata or {}).get("raw_reward", raw)),
        truncated=sample.status == Sample.Status.TRUNCATED,
        index=sample.index or 0,
        columns=read_columns(sample, config),
    )
    return sequence if sample.rollout_id is None else SiblingSequence(**vars(sequence), rollout_id=sample.rollout_id)


def _naming_the_sample[Result](read: Callable[..., Result], sample: Sample, *arguments: Any) -> Result:
    try:
        return read(sample, *arguments)
    except ValueError as error:
        raise JobError(f"sample {sample.index}: {error}") from None
