"""slime's helpers for images, and the part of qwen-vl-utils that its plugins import."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slimecp.generation.state import GenerateState
from slimecp.image_spans import Image
from slimecp.images.decoding import data_uri
from slimecp.images.format import Sizes, job_sizes
from slimecp.images.pictures import Picture, image_of


def build_processor_kwargs(multimodal_inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """With these, the processor gives token ids as lists, and patches as tensors."""
    given = dict(multimodal_inputs or {})
    wanted = {f"{kind}_kwargs": {"return_tensors": "pt"} for kind in ("images", "videos", "audio")}
    wanted |= {"text_kwargs": {"return_tensors": None, "return_mm_token_type_ids": False}}  # type: ignore[dict-item]
    return given | {name: {**(given.get(name) or {}), **options} for name, options in wanted.items()}


def encode_image_for_rollout_engine(image: Any) -> str:
    """Transparency is dropped, as the processor drops it, so that the engine and the trainer see the same."""
    is_untouched = isinstance(image, Picture) and not image.is_loaded
    is_pillows = hasattr(image, "convert") and not is_untouched
    return data_uri(Image.of(np.asarray(image.convert("RGB"))) if is_pillows else image_of(image))


def process_vision_info(prompt: Any, processor: Any) -> dict[str, Any]:
    """`multimodal_inputs` for the images among these messages' parts."""
    images, videos = vision_inputs(prompt, image_patch_size=processor.image_processor.patch_size)
    return {"images": images, "videos": videos}


def vision_inputs(
    conversations: Any,
    return_video_kwargs: bool = False,
    return_video_metadata: bool = False,
    image_patch_size: int = 14,
) -> tuple[Any, ...]:
    images = [fetch_image(part, image_patch_size) for part in extract_vision_info(conversations)]
    return (images or None, None, *([{}] if return_video_kwargs else []))


def extract_vision_info(conversations: Any) -> list[Mapping[str, Any]]:
    parts = list(_parts(conversations))
    for kind in ("video", "audio"):
        if any(kind in str(part.get("type")) or part.get(kind) is not None for part in parts):
            raise ValueError(f"a message has {kind}, which is not supported")
    return [part for part in parts if "image" in str(part.get("type")) or part.get("image") is not None]


def fetch_image(ele: Mapping[str, Any], image_patch_size: int = 14) -> Picture:
    """In a job, at a size that its model's processor leaves alone."""
    state, side = GenerateState.current(), 2 * image_patch_size
    return Picture(image_of(ele, (state and job_sizes(state.args)) or Sizes(side, 4 * side**2, 16384 * side**2)))


def _parts(conversations: Any) -> Iterator[Mapping[str, Any]]:
    for each in () if isinstance(conversations, str) else conversations:
        if isinstance(each, Sequence):
            yield from _parts(each)
        elif isinstance(each.get("content"), list):
            yield from (part for part in each["content"] if isinstance(part, Mapping))
