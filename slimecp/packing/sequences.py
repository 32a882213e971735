"""Reduces samples to compact training sequences."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slimecp.batch import TrainSequence
from slimecp.config import Config
from slimecp.episodes import episode_positions
from slimecp.errors import JobError
from slimecp.packing.columns import read_columns
from slimecp.packing.fields import finite, loss_mask, token_ids
from slimecp.packing.image_checks import checked_spans
from slimecp.packing.rewards import normalize_rewards, raw_reward
from slimecp.sample import Sample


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
    for siblings in episode_positions(sequences):
        pooled = sum(sequences[position].mask_total for position in siblings)
        for position in siblings:
            sequences[position] = replace(sequences[position], mask_total=pooled)
    return sequences


def _sequence(sample: Sample, raw: float, reward: float, config: Config) -> TrainSequence:
    tokens, mask = token_ids(sample, config.architecture.vocab_size), loss_mask(sample)
    return TrainSequence(
        tokens=tokens,
        loss_mask=mask,
        mask_total=int(np.count_nonzero(mask)),
        reward=finite("the reward", reward),
        raw_reward=finite("the reward", (sample.metadata or {}).get("raw_reward", raw)),
        truncated=sample.status == Sample.Status.TRUNCATED,
        index=sample.index or 0,
        rollout_id=sample.rollout_id,
        columns=read_columns(sample, config),
        image_spans=checked_spans(sample, tokens, config.architecture.tower),
    )


def _naming_the_sample[Result](read: Callable[..., Result], sample: Sample, *arguments: Any) -> Result:
    try:
        return read(sample, *arguments)
    except ValueError as error:
        raise JobError(f"sample {sample.index}: {error}") from None
