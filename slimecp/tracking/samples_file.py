"""A few samples of every rollout and evaluation, kept beside the metrics file for `slimecp report`.

One JSON object per line. Version 1 cut long texts, and had no masks, metadata or evaluations.
"""

import functools
import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slimecp.config import Config
from slimecp.sample import Sample
from slimecp.tracking.metrics_file import MetricsFile

logger = logging.getLogger(__name__)

SAMPLES_VERSION = 2
_SAMPLES_KEPT = 4


def samples_path(metrics_file: Path) -> Path:
    return metrics_file.with_suffix(".samples.jsonl")


def append_samples(config: Config, rollout_id: int, samples: Sequence[Sample], eval_set: str | None = None) -> None:
    """Keeps samples from the lowest reward to the highest. A failure to write never ends the job."""
    if not config.tracking.metrics_file or not samples:
        return
    metrics_file = Path(config.tracking.metrics_file)
    if not metrics_file.is_file():  # nothing belongs beside /dev/stdout
        return
    key = config.reward.reward_key if eval_set is None else config.reward.eval_reward_key
    place = {"rollout_id": rollout_id} if eval_set is None else {"eval_step": rollout_id, "eval_set": eval_set}
    try:
        ranked = sorted(samples, key=lambda sample: _reward(sample, key) or 0.0)
        picks = sorted({rank * (len(ranked) - 1) // (_SAMPLES_KEPT - 1) for rank in range(_SAMPLES_KEPT)})
        records = [_record(ranked[pick], key, config.checkpoint.hf_dir) for pick in picks]
        file = MetricsFile(samples_path(metrics_file))
        try:
            file.write({"format_version": SAMPLES_VERSION, **place, "samples": records}, "rollout_id")
        finally:
            file.close(failed=False)
    except Exception as error:  # a plugin may have put anything on a sample
        logger.warning("Could not keep the samples of rollout %d: %s", rollout_id, error)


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
        "metadata": sample.metadata,
    }
    return record | _by_mask(sample, checkpoint)


def _by_mask(sample: Sample, checkpoint: Path | None) -> dict[str, Any]:
    """Where the mask matters, the text comes from the tokens, since those are what is trained on."""
    mask = [1] * sample.response_length if sample.loss_mask is None else sample.loss_mask
    runs = [{"trained": trained, "tokens": len(list(run))} for trained, run in itertools.groupby(map(bool, mask))]
    start = len(sample.tokens) - len(mask)
    if not runs or (sample.response and all(mask)) or start < 0 or not (tokenizer := _tokenizer(checkpoint)):
        return {"mask": runs}

    def decode(first: int, last: int) -> str:
        return tokenizer.decode(list(map(int, sample.tokens[first:last])), skip_special_tokens=False)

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
