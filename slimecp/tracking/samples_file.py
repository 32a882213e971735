"""A few samples of every rollout, kept beside the metrics file for `slimecp report`: one JSON object per line."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slimecp.config import Config
from slimecp.sample import Sample
from slimecp.tracking.metrics_file import MetricsFile

logger = logging.getLogger(__name__)

_SAMPLES_PER_ROLLOUT = 4
_MOST_CHARACTERS = 2000


def samples_path(metrics_file: Path) -> Path:
    return metrics_file.with_suffix(".samples.jsonl")


def append_samples(config: Config, rollout_id: int, samples: Sequence[Sample]) -> None:
    """Keeps samples from the lowest reward to the highest. A failure to write never ends the job."""
    if not config.tracking.metrics_file or not samples:
        return
    metrics_file = Path(config.tracking.metrics_file)
    if not metrics_file.is_file():  # nothing belongs beside /dev/stdout
        return
    ranked = sorted(samples, key=lambda sample: _reward(sample, config.reward.reward_key) or 0.0)
    picks = sorted({rank * (len(ranked) - 1) // (_SAMPLES_PER_ROLLOUT - 1) for rank in range(_SAMPLES_PER_ROLLOUT)})
    records = [_record(ranked[pick], config.reward.reward_key) for pick in picks]
    try:
        file = MetricsFile(samples_path(metrics_file))
        try:
            file.write({"rollout_id": rollout_id, "samples": records}, "rollout_id")
        finally:
            file.close(failed=False)
    except OSError as error:
        logger.warning("Could not keep the samples of rollout %d: %s", rollout_id, error)


def _record(sample: Sample, reward_key: str | None) -> dict[str, Any]:
    return {
        "prompt": _shortened(_prompt_text(sample.prompt)),
        "response": _shortened(str(sample.response)),
        "label": None if sample.label is None else _shortened(str(sample.label)),
        "reward": _reward(sample, reward_key),
        "response_length": int(sample.response_length),
        "status": sample.status.value,
    }


def _reward(sample: Sample, key: str | None) -> float | None:
    reward: Any = sample.reward.get(key) if key and isinstance(sample.reward, dict) else sample.reward
    try:
        return float(reward)
    except (TypeError, ValueError):  # a plugin may turn it into a number later
        return None


def _prompt_text(prompt: object) -> str:
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)
    return str(prompt)


def _shortened(text: str) -> str:
    """Keeps both ends: the question and the answer usually come last."""
    half = _MOST_CHARACTERS // 2
    if len(text) <= _MOST_CHARACTERS:
        return text
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"
