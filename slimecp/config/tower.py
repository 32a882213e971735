"""Whether a job has images, whether its model can read them, and how that model wants their pixels."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slimecp.blocks.lora import plan_adapters
from slimecp.blocks.table import Part
from slimecp.config.freezing import frozen_parameters
from slimecp.config.job import Config
from slimecp.config.sections.generation import EvalDataset, PromptSet
from slimecp.errors import UsageError

VISION_SPEC = ("slime_plugins.models.qwen3_5_vl", "get_qwen3_5_vl_model_provider")
FEATURE_CACHE_VARIABLE = "SGLANG_VLM_CACHE_SIZE_MB"
# What transformers assumes where the processor's file is silent.
_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def asks_for_images(values: Mapping[str, Any]) -> bool:
    """`values` are flags by their fields' names."""
    return values.get("multimodal_keys") is not None or tuple(values.get("spec") or ()) == VISION_SPEC


def tower_problems(config: Config, given: Mapping[str, Any]) -> Iterator[str]:
    if not asks_for_images(given) or (model := config.known_architecture) is None:
        return
    flag = "--multimodal-keys" if given.get("multimodal_keys") is not None else f"--spec {' '.join(VISION_SPEC)}"
    if model.vision is None:
        yield f"{flag}: this {model.model_type} model has no vision tower that can be trained; Qwen3.5 has one"
    elif model.vision.problem:
        yield f"{flag}: in the vision_config of --hf-checkpoint, {model.vision.problem}"


def media_problems(config: Config, given: Mapping[str, Any]) -> Iterator[str]:
    sets: list[PromptSet | EvalDataset] = [*config.data.sets, *config.eval.datasets]
    flag = config.data.multimodal_keys
    own = [(f"multimodal_keys of the set {s.name!r}", s.multimodal_keys) for s in sets if s.multimodal_keys != flag]
    for where, keys in [("--multimodal-keys", flag), *own]:
        for kind, column in (keys or {}).items():
            if kind in ("video", "audio"):
                yield f"{where}: {kind} is not supported, only images"
            elif kind != "image" or not (isinstance(column, str) and column):
                yield f'{where} must name the column of images, as in {{"image": "images"}}'
            elif not asks_for_images(given):
                yield f"{where} needs a job with images: give --multimodal-keys '{{}}'"


def stale_feature_problems(config: Config) -> Iterator[str]:
    """SGLang keeps an image's features through a weight sync, and does not say whether it has that cache."""
    is_external = config.cluster.rollout_external_engine_addrs and not config.debug.debug_train_only
    if is_external and os.environ.get(FEATURE_CACHE_VARIABLE) != "0" and trains_tower(config):
        yield (
            "--rollout-external-engine-addrs: the vision tower trains, so the engines would serve images' features "
            f"from older weights. Start them with {FEATURE_CACHE_VARIABLE}=0, and set that for this job too"
        )


def trains_tower(config: Config) -> bool:
    """Whether an image's features change as the job trains."""
    if (tower := config.architecture.tower) is None:
        return False
    if lora := config.lora.settings:
        return any(adapter.base.part is Part.TOWER for adapter in plan_adapters(config.architecture, lora))
    frozen = frozen_parameters(config)
    return any((None, entry.parameter) not in frozen for entry in tower.entries())


@dataclass(frozen=True)
class PixelScale:
    """The tower reads `(pixel - offset) / divisor`, for each of red, green and blue."""

    offset: tuple[float, ...]
    divisor: tuple[float, ...]

    @classmethod
    def of(cls, folder: Path) -> "PixelScale":
        """From the image processor's settings, where transformers looks for them."""
        try:
            settings = processor_settings(folder)
            factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
            given = settings.get("image_mean", _MEAN), settings.get("image_std", _DEVIATION)
            wanted = given if settings.get("do_normalize", True) else (0, 1)
            by_channel = ([each] * 3 if isinstance(each, int | float) else each for each in wanted)
            return cls(*((red / factor, green / factor, blue / factor) for red, green, blue in by_channel))
        except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise UsageError(
                f"--hf-checkpoint: cannot read the image processor's settings in {folder}: {error}"
            ) from None


def processor_settings(folder: Path) -> Any:
    whole = folder / "processor_config.json"
    settings = _read(whole).get("image_processor") if whole.exists() else None
    return settings or _read(folder / "preprocessor_config.json")


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))
