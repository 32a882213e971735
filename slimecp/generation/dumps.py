"""Saves and replays rollouts for debugging, in slime's file format."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slimecp.errors import JobError, UsageError
from slimecp.sample import Sample

FORMAT_VERSION = 1  # slime's files have none, and the same content


def dump_path(template: str, rollout_id: int, evaluation: bool = False) -> Path:
    return Path(template.replace("{rollout_id}", f"eval_{rollout_id}" if evaluation else str(rollout_id)))


def save_samples(path: Path, rollout_id: int, samples: Sequence[Sample]) -> None:
    import torch

    stored = [_plain(sample.to_dict()) for sample in samples]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"format_version": FORMAT_VERSION, "rollout_id": rollout_id, "samples": stored}, path)
    except (OSError, RuntimeError) as error:
        raise JobError(f"--save-debug-rollout-data: cannot write {path}: {error}") from None


def subsample(samples: list[Sample], share: float | None) -> list[Sample]:
    """That share of them, half from each end."""
    count = len(samples) if share is None else max(1, int(len(samples) * share))
    return samples[: count // 2] + samples[len(samples) - (count - count // 2) :]


def load_samples(path: Path) -> list[Sample]:
    """Reads plain data only: a file that would run code is refused."""
    import torch

    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        if (version := stored.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}; this release reads {FORMAT_VERSION}")
        return [Sample.from_dict(sample) for sample in stored["samples"]]
    except pickle.UnpicklingError:
        raise UsageError(f"--load-debug-rollout-data: {path} is damaged, or holds more than plain data") from None
    except (OSError, EOFError, RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"--load-debug-rollout-data: cannot read {path}: {error}") from None


_PLAIN_TYPES = {type(None), bool, int, float, str}


def _plain(value: Any) -> Any:
    """What a `weights_only` load accepts. Objects of other classes become their text."""
    if type(value) in _PLAIN_TYPES:
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key) if not isinstance(key, tuple) else key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return list(value) if set(map(type, value)) <= _PLAIN_TYPES else [_plain(item) for item in value]
    return str(value)
