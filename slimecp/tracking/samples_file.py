"""A few samples of every rollout and evaluation, kept beside the metrics file for `slimecp report`.

One JSON object per line. Version 1 cut long texts, and had no masks, metadata or evaluations. Version 2 had no
group, kept or dropped.
"""

import functools
import itertools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slimecp.batch import TrainSequence
from slimecp.config import Config
from slimecp.config.redaction import redacted
from slimecp.episodes import group_positions
from slimecp.images.decoding import thumbnail_uri
from slimecp.images.format import PAD
from slimecp.images.samples import shown_pictures
from slimecp.sample import Sample
from slimecp.tracking.metrics_file import append_record, regular_metrics_file

logger = logging.getLogger(__name__)

SAMPLES_VERSION = 3
_SAMPLES_KEPT, _GROUP_MEMBERS_KEPT = 4, 8
_IMAGES_KEPT, _THUMBNAIL_SIDE = 8, 384
_EXPANDED_IMAGE = re.compile(f"(?:{re.escape(PAD)}){{2,}}+")


@dataclass(frozen=True)
class DroppedGroup:
    """What is kept of a group that the dynamic filter dropped."""

    reason: str
    rewards: Sequence[float]
    example: Sample


def samples_path(metrics_file: Path) -> Path:
    return metrics_file.with_suffix(".samples.jsonl")


def append_samples(
    config: Config,
    rollout_id: int,
    samples: Sequence[Sample],
    eval_set: str | None = None,
    sequences: Sequence[TrainSequence] = (),
    dropped: Sequence[DroppedGroup] = (),
    rollouts_trained: int | None = None,  # for an evaluation that ends after later rollouts
) -> None:
    """Keeps samples from the lowest reward to the highest, and one group. A failure to write never ends the job."""
    if not samples or not (metrics_file := regular_metrics_file(config)):
        return
    key = config.reward.reward_key if eval_set is None else config.reward.eval_reward_key
    folder = config.checkpoint.hf_dir
    line: dict[str, Any] = {"format_version": SAMPLES_VERSION}
    line |= {"rollout_id": rollout_id} if eval_set is None else {"eval_step": rollout_id, "eval_set": eval_set}
    line |= {} if rollouts_trained is None else {"rollouts_trained": rollouts_trained}
    try:
        ranked = sorted(samples, key=lambda sample: _reward(sample, key) or 0.0)
        line["samples"] = [_record(sample, key, folder) for sample in evenly_picked(ranked, _SAMPLES_KEPT)]
        if eval_set is None and (group := _group(config, samples, sequences)):
            line["group"] = group
        line["dropped"] = [
            {"reason": each.reason, "rewards": each.rewards, "samples": [_record(each.example, key, folder)]}
            for each in dropped
        ]
        append_record(samples_path(metrics_file), line)
    except Exception as error:  # a plugin may have put anything on a sample
        logger.warning("Could not keep the samples of rollout %d: %s", rollout_id + 1, error)


def evenly_picked[T](items: Sequence[T], count: int) -> list[T]:
    """Up to `count` of them, the first and the last included."""
    picks = {pick * (len(items) - 1) // (count - 1) for pick in range(count)} if items else ()
    return [items[pick] for pick in sorted(picks)]


def _group(config: Config, samples: Sequence[Sample], sequences: Sequence[TrainSequence]) -> dict[str, Any] | None:
    """The one whose rewards differ most, best first. A conversion hook's sequences cannot be matched with samples."""
    key, is_matched = config.reward.reward_key, sequences and not config.hooks.custom_convert_samples_to_train_data_path
    rewards = [each.raw_reward for each in sequences] if is_matched else [_reward(each, key) or 0.0 for each in samples]
    groups = [
        sorted(members, key=lambda position: -rewards[position])
        for members in group_positions(samples, config.rollout.n_samples_per_prompt)
        if len(members) > 1
    ]
    if not groups or config.algorithm.loss_type == "sft_loss":
        return None
    members = max(groups, key=lambda members: rewards[members[0]] - rewards[members[-1]])
    records = []
    for position in evenly_picked(members, _GROUP_MEMBERS_KEPT):
        record = _record(samples[position], key, config.checkpoint.hf_dir)
        if is_matched:
            record |= {"reward": rewards[position], _name_of_final_reward(config): sequences[position].reward}
        records.append(record)
    return {"rewards": [rewards[position] for position in members], "samples": records}


def _name_of_final_reward(config: Config) -> str:
    """It is every token's advantage, unless the trainer goes on to add to it, whiten it or spread it over tokens."""
    algorithm = config.algorithm
    is_edited = algorithm.normalize_advantages or config.distillation.use_opd or algorithm.use_critic
    is_hooked = config.hooks.custom_advantage_function_path or config.hooks.rollout_data_postprocess_path
    return "final_reward" if is_edited or is_hooked else "advantage"


def _record(sample: Sample, reward_key: str | None, checkpoint: Path | None) -> dict[str, Any]:
    record = {
        "prompt": _turns(sample.prompt),
        "response": str(sample.response),
        "label": None if sample.label is None else str(sample.label),
        "reward": _reward(sample, reward_key),
        "reward_parts": sample.reward if isinstance(sample.reward, Mapping) else None,
        "response_length": int(sample.response_length),
        "status": sample.status.value,
        "removed": bool(sample.remove_sample),
        "weight_versions": list(dict.fromkeys(sample.weight_versions)),
        "metadata": redacted(sample.metadata),
        "source": sample.source,
    }
    return record | _images(sample) | _by_mask(sample, checkpoint)


def _images(sample: Sample) -> dict[str, Any]:
    pictures = list(enumerate(shown_pictures(sample), start=1))
    kept = [
        {"number": number, "size": f"{each.width} x {each.height}", "thumbnail": thumbnail_uri(each, _THUMBNAIL_SIDE)}
        for number, each in evenly_picked(pictures, _IMAGES_KEPT)
    ]
    return {"images": kept, "image_count": len(pictures)} if kept else {}


def _by_mask(sample: Sample, checkpoint: Path | None) -> dict[str, Any]:
    """Where the mask matters, the text comes from the tokens, since those are what is trained on."""
    mask = [1] * sample.response_length if sample.loss_mask is None else sample.loss_mask
    runs = [{"trained": trained, "tokens": len(list(run))} for trained, run in itertools.groupby(map(bool, mask))]
    start = len(sample.tokens) - len(mask)
    if not runs or (sample.response and all(mask)) or start < 0 or not (tokenizer := _tokenizer(checkpoint)):
        return {"mask": runs}

    def decode(first: int, last: int) -> str:
        text = tokenizer.decode(list(map(int, sample.tokens[first:last])), skip_special_tokens=False)
        return _EXPANDED_IMAGE.sub(PAD, text) if sample.image_spans else text

    bounds = itertools.accumulate((run["tokens"] for run in runs), initial=start)
    texts = [decode(*pair) for pair in itertools.pairwise(bounds)]
    runs = [run | {"characters": len(text)} for run, text in zip(runs, texts, strict=True)]
    return {"prompt": decode(0, start), "response": "".join(texts), "mask": runs}


@functools.cache
def _tokenizer(checkpoint: Path | None) -> Any:
    from tokenizers import Tokenizer

    file = Path(checkpoint or "", "tokenizer.json")
    return Tokenizer.from_file(str(file)) if checkpoint and file.is_file() else None


def _reward(sample: Sample, key: str | None) -> float | None:
    reward: Any = sample.reward.get(key) if key and isinstance(sample.reward, dict) else sample.reward
    try:
        return float(reward)
    except (TypeError, ValueError):  # a plugin may turn it into a number later
        return None


def _turns(prompt: object) -> str | list[str]:
    if not (isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)):
        return str(prompt)
    return [
        f"{message.get('role')}: {message.get('content') or ''}"
        + "".join(f"\n{json.dumps(call, ensure_ascii=False, default=str)}" for call in message.get("tool_calls") or ())
        for message in prompt
    ]
