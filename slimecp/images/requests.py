"""Mends or refuses a request with images before SGLang sees it.

SGLang wants one placeholder for each image. Given more it never answers, and the next weight sync waits for that
request for ever. It would also fetch any address and open any path that stands in an image's place.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from slimecp.images.format import PAD, PLACEHOLDER, TAG, VIDEO_PAD, Marks
from slimecp.images.placeholders import runs_of

_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_EXPANDED = re.compile(re.escape(PLACEHOLDER).replace(re.escape(PAD), f"(?:{re.escape(PAD)})++"))
_NOT_INLINE = (
    "an image must be a data URI, as encode_image_for_rollout_engine gives: the engines fetch no address and open no "
    "path, since a model or a tool may have written it"
)


class StrayPlaceholder(ValueError):
    """The model or a tool wrote an image's token, and no engine can read that beside real images."""


def mended(request: Mapping[str, Any], marks: Marks | None) -> Mapping[str, Any]:
    """The request itself if it has no `image_data`. Raises ValueError for one that must not be sent."""
    for kind in ("video", "audio"):
        if request.get(f"{kind}_data"):
            raise ValueError(f"{kind}_data is refused: {kind} is not supported")
    if isinstance(messages := request.get("messages"), list):
        _check_messages(messages)
    if not (given := request.get("image_data")):
        return request
    key = "text" if request.get("input_ids") is None else "input_ids"
    prompt = request.get(key)
    if not isinstance(prompt, str | list | np.ndarray) or not len(prompt):
        raise ValueError("image_data needs input_ids or text")
    if isinstance(prompt, str) or not isinstance(prompt[0], str | list | np.ndarray):
        images = _inline(given)
        return {**request, key: _one_each(prompt, len(images), marks), "image_data": images}
    given = given if isinstance(given, list) else [given] * len(prompt)
    if len(given) != len(prompt):
        raise ValueError(f"a batch of {len(prompt)} prompts needs as many entries of image_data, not {len(given)}")
    batch = [_inline(each) for each in given]
    prompts = [_one_each(each, len(own), marks) if own else each for each, own in zip(prompt, batch, strict=True)]
    return {**request, key: prompts, "image_data": [own or None for own in batch]}


def with_images_named(prompt: Any, images: list[Any], marks: Marks) -> Any:
    """A mended request's prompt with a hash in each image's place, so that prompts differ where their images do."""
    names = (f"<{hash(str(image))}>" for image in images)
    if isinstance(prompt, str):
        return re.sub(re.escape(PAD), lambda _: next(names), prompt)
    return [next(names) if token == marks.pad else token for token in prompt]


def _inline(given: Any) -> list[str]:
    images = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(image, str) and (image.startswith("data:") or _BASE64.fullmatch(image)) for image in images):
        raise ValueError(_NOT_INLINE)
    # Bare base64 that begins with a slash, as a JPEG's does, would be taken for a path.
    return [image if image.startswith("data:") else f"data:image/png;base64,{image}" for image in images]


def _one_each(prompt: Any, count: int, marks: Marks | None) -> Any:
    if marks is None:
        return prompt
    if isinstance(prompt, str):
        text, found = _EXPANDED.subn(PLACEHOLDER, prompt if PAD in prompt else prompt.replace(TAG, PLACEHOLDER))
        _check_counts(count, [found], has_strays=text.count(PAD) > found or VIDEO_PAD in text or TAG in text)
        return text
    ids = np.asarray(prompt)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError("input_ids must be whole numbers")
    starts, stops = runs_of(ids, marks.pad)
    around = np.concatenate([[-1], ids, [-1]])
    framed = (around[starts] == marks.start) & (around[stops + 1] == marks.end)
    counts = [int(framed.sum()), int((framed & (stops - starts > 1)).sum())]  # a model may imitate a whole one
    _check_counts(count, counts, has_strays=len(starts) > count or marks.video_pad in ids)
    kept = ids[(ids != marks.pad) | (around[:-2] != marks.pad)]
    return kept if isinstance(prompt, np.ndarray) else kept.tolist()


def _check_counts(images: int, placeholders: list[int], has_strays: bool) -> None:
    if images not in placeholders:
        raise ValueError(f"the prompt has {placeholders[0]} times {PLACEHOLDER}, but there are {images} images")
    if has_strays:
        raise StrayPlaceholder(f"beside its images, the prompt has {PAD}, {VIDEO_PAD} or {TAG} as text")


def _check_messages(messages: list[Any]) -> None:
    has_images = False
    for part in _parts(messages):
        for kind in ("video", "audio"):
            if kind in str(part.get("type")):
                raise ValueError(f"a part of the type {part['type']!r:.40} is refused: {kind} is not supported")
        if "image" in str(part.get("type")):
            url, has_images = part.get("image_url"), True
            if not str(url.get("url") if isinstance(url, dict) else url).startswith("data:"):
                raise ValueError(_NOT_INLINE)
    if has_images and PAD in str(messages):
        raise StrayPlaceholder(f"beside their images, the messages have {PAD} as text")


def _parts(messages: list[Any]) -> Iterator[dict[str, Any]]:
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict):
                yield from [part, *_parts([part])]  # a tool's result has parts of its own
