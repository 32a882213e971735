"""From samples to training sequences, through the user's reward and conversion hooks."""

import logging
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from slimecp import packing
from slimecp.batch import TrainSequence
from slimecp.config import Config
from slimecp.errors import JobError
from slimecp.hooks.loading import Hook, configured_hook
from slimecp.images.decoding import image_threads
from slimecp.images.format import job_format
from slimecp.images.samples import settle_images
from slimecp.packing.fields import is_finite_number
from slimecp.sample import Sample, SampleError, SampleStatus

logger = logging.getLogger(__name__)

_REQUIRED_COLUMNS = ("tokens", "response_lengths", "rewards")
_SAMPLE_FIELD_BY_COLUMN = {
    "tokens": "tokens",
    "response_lengths": "response_length",
    "loss_masks": "loss_mask",
    "rollout_log_probs": "rollout_log_probs",
    "teacher_log_probs": "teacher_log_probs",
    "rollout_routed_experts": "rollout_routed_experts",
    "multimodal_train_inputs": "multimodal_train_inputs",
    "sample_indices": "index",
    "rollout_ids": "rollout_id",
}


def to_sequences(samples: list[Sample], args: Namespace, config: Config) -> list[TrainSequence]:
    sequences = _through_hooks(samples, args, config)
    if cause := _why_nothing_is_learned(sequences, args):
        logger.warning("This rollout has nothing to train on: %s", cause)
    return sequences


def settle_all_images(samples: Sequence[Sample], args: Namespace, culprit: str) -> None:
    """For samples that the sampler has not seen, or that a hook may have changed since."""
    if (form := job_format(args)) is None:
        return

    def settle(sample: Sample) -> None:
        try:
            settle_images(sample, form)
        except (ValueError, TypeError) as error:
            raise SampleError(culprit, sample, str(error)) from None

    list(image_threads().map(settle, {id(sample): sample for sample in samples}.values()))


def _why_nothing_is_learned(sequences: Sequence[TrainSequence], args: Namespace) -> str | None:
    trained = [sequence for sequence in sequences if sequence.loss_mask.any()]
    if not trained:
        return "every response is empty, masked by its loss_mask, or marked remove_sample"
    other_signal = args.custom_advantage_function_path or args.use_opd or args.use_critic
    if args.loss_type == "policy_loss" and not other_signal and not any(sequence.reward for sequence in trained):
        return f"every advantage is 0, with a mean reward of {fmean(each.raw_reward for each in trained):.3g}"
    return None


def _through_hooks(samples: list[Sample], args: Namespace, config: Config) -> list[TrainSequence]:
    if convert := configured_hook(args, "custom_convert_samples_to_train_data_path"):
        return _from_train_data(convert(args, samples), samples, convert, args, config)
    rewards = None
    if post_process := configured_hook(args, "custom_reward_post_process_path"):
        rewards = _checked_rewards(post_process(args, samples), samples, post_process)
    origin = f"--rollout-function-path {args.rollout_function_path}"
    settle_all_images(samples, args, origin)
    return _convert(samples, config, rewards, origin)


def validation_sequences(samples: list[Sample], config: Config) -> list[TrainSequence]:
    return packing.to_sequences(samples, config, ([0.0] * len(samples), [0.0] * len(samples)))


def _from_train_data(
    data: Any, given: Sequence[Sample], hook: Hook, args: Namespace, config: Config
) -> list[TrainSequence]:
    """`data` is slime's trainer input: one list per key, one entry per sample."""
    if not isinstance(data, Mapping) or any(data.get(key) is None for key in _REQUIRED_COLUMNS):
        raise JobError(f"{hook.name} must return a dict with the keys {', '.join(_REQUIRED_COLUMNS)}")
    samples = [Sample(index=position) for position in range(len(data["tokens"]))]
    columns = {key: data[key] for key in (*_SAMPLE_FIELD_BY_COLUMN, "truncated") if data.get(key) is not None}
    for key, values in columns.items():
        if len(values) != len(samples):
            raise JobError(f"{hook.name}: {key!r} has {len(values)} entries, but 'tokens' has {len(samples)}")
        for sample, value in zip(samples, values, strict=True):
            if key == "truncated":
                sample.status = SampleStatus.TRUNCATED if value else SampleStatus.COMPLETED
            else:
                setattr(sample, _SAMPLE_FIELD_BY_COLUMN[key], value)
    if "multimodal_train_inputs" not in columns:  # a hook that was written for text passes the very lists on
        inputs = {id(each.tokens): each.multimodal_train_inputs for each in given}
        for sample in samples:
            sample.multimodal_train_inputs = inputs.get(id(sample.tokens))
    settle_all_images(samples, args, hook.name)
    rewards = _checked_rewards((data.get("raw_reward", data["rewards"]), data["rewards"]), samples, hook)
    sequences = _convert(samples, config, rewards, hook.name)
    totals = data.get("rollout_mask_sums")
    return sequences if totals is None else _with_mask_totals(sequences, totals, hook)


def _with_mask_totals(sequences: list[TrainSequence], totals: Any, hook: Hook) -> list[TrainSequence]:
    is_one_each = isinstance(totals, Collection) and len(totals) == len(sequences)
    if not is_one_each or not all(is_finite_number(total) and total >= 0 for total in totals):
        raise JobError(f"{hook.name}: 'rollout_mask_sums' must hold one count for each sample, not {totals!r:.80}")
    return [replace(sequence, mask_total=float(total)) for sequence, total in zip(sequences, totals, strict=True)]


def _checked_rewards(pair: Any, samples: Sequence[Sample], hook: Hook) -> tuple[list[float], list[float]]:
    try:
        raw, final = (list(values) for values in pair)
    except (TypeError, ValueError):
        raise JobError(f"{hook.name} must return (raw_rewards, rewards), not {pair!r:.80}") from None
    for values in (raw, final):
        if len(values) != len(samples):
            raise JobError(f"{hook.name} gave {len(values)} rewards for {len(samples)} samples")
        for sample, value in zip(samples, values, strict=True):
            if not is_finite_number(value):
                raise JobError(f"{hook.name} gave sample {sample.index} the reward {value!r:.60}")
    return [float(value) for value in raw], [float(value) for value in final]


def _convert(
    samples: list[Sample], config: Config, rewards: tuple[list[float], list[float]] | None, origin: str
) -> list[TrainSequence]:
    try:
        return packing.to_sequences(samples, config, rewards)
    except JobError as error:
        raise JobError(f"{origin} gave what cannot be trained on: {error}") from None
