"""Saves and replays rollouts for debugging, in slime's file format."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import PIL.Image

from slimecp.errors import JobError, UsageError
from slimecp.image_spans import Image, ImageSpan
from slimecp.images import decoding
from slimecp.images.pictures import Picture, image_of
from slimecp.images.samples import pictures_of
from slimecp.images.train_inputs import is_derived
from slimecp.sample import Sample

FORMAT_VERSION = 1  # slime's files have none, and the same content


def dump_path(template: str, rollout_id: int, evaluation: bool = False) -> Path:
    return Path(template.replace("{rollout_id}", f"eval_{rollout_id}" if evaluation else str(rollout_id)))


def save_samples(path: Path, rollout_id: int, samples: Sequence[Sample]) -> None:
    import torch

    uris: dict[str, str] = {}  # a pickle holds one object once
    stored = [_stored(sample, uris) for sample in samples]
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
        decode = functools.cache(image_of)
        return [_with_images(Sample.from_dict(sample), decode) for sample in stored["samples"]]
    except pickle.UnpicklingError:
        raise UsageError(f"--load-debug-rollout-data: {path} is damaged, or holds more than plain data") from None
    except (OSError, EOFError, RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"--load-debug-rollout-data: cannot read {path}: {error}") from None


def _stored(sample: Sample, uris: dict[str, str]) -> dict[str, Any]:
    """Images become data URIs."""
    import torch

    def uri(image: Image) -> str:
        text = decoding.data_uri(image)
        return uris.setdefault(text, text)

    fields = sample.to_dict()
    if pictures := pictures_of(sample):
        images = [uri(image_of(each)) if isinstance(each, PIL.Image.Image) else each for each in pictures]
        fields["multimodal_inputs"] = {**sample.multimodal_inputs, "images": images}
    if sample.image_spans:
        fields["image_spans"] = [vars(span) | {"image": uri(span.image)} for span in sample.image_spans]
    inputs = None if is_derived(sample.multimodal_train_inputs) else sample.multimodal_train_inputs
    if isinstance(inputs, Mapping):  # as lists they would take gigabytes
        inputs = {key: value if torch.is_tensor(value) else _plain(value) for key, value in inputs.items()}
        return _plain(fields | {"multimodal_train_inputs": None}) | {"multimodal_train_inputs": inputs}
    return _plain(fields | {"multimodal_train_inputs": inputs})


def _with_images(sample: Sample, decode: Callable[[str], Image]) -> Sample:
    if spans := vars(sample)["image_spans"]:
        sample.image_spans = [ImageSpan(**span | {"image": decode(span["image"])}) for span in spans]
    if pictures := pictures_of(sample):
        restored = [Picture(decode(each)) if str(each)[:5] == "data:" else each for each in pictures]
        sample.multimodal_inputs["images"] = restored
    return sample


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
