"""A sample's images. Plugins give them in slime's fields, and the trainer reads `image_spans`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image

from slimecp.image_spans import Image
from slimecp.images import decoding, placeholders
from slimecp.images.format import ImageFormat
from slimecp.images.pictures import Picture, image_of
from slimecp.images.sources import ImageFile
from slimecp.images.train_inputs import TrainInputs, images_in, is_derived
from slimecp.sample import Sample

_OF_THE_PROMPT = "prompt_image_count"  # an attribute of a sample that has started, since observations add images


def inputs_of(files: Sequence[ImageFile]) -> dict[str, Any] | None:
    """A new sample's `multimodal_inputs`."""
    return {"images": [Picture(file) for file in files], "videos": None} if files else None


def pictures_of(sample: Sample) -> list[Any]:
    inputs = sample.multimodal_inputs
    pictures = inputs.get("images") if isinstance(inputs, Mapping) else None
    return list(pictures) if isinstance(pictures, list | tuple) else [] if pictures is None else [pictures]


def has_images(sample: Sample) -> bool:
    return bool(sample.image_spans or sample.multimodal_train_inputs is not None or sample.multimodal_inputs)


def current_images(sample: Sample, form: ImageFormat) -> list[Image]:
    """Those of its tokens so far, or else of its prompt. Blocks."""
    for kind in ("video", "audio"):
        inputs = sample.multimodal_inputs if isinstance(sample.multimodal_inputs, Mapping) else {}
        if inputs.get(kind) or inputs.get(f"{kind}s"):
            raise ValueError(f"multimodal_inputs has {kind}, which is not supported")
    if not is_derived(sample.multimodal_train_inputs) and (given := images_in(sample.multimodal_train_inputs, form)):
        return given
    known = [span.image for span in sample.image_spans or ()] or images_in(sample.multimodal_train_inputs, form)
    pictures = pictures_of(sample)
    return (
        known
        if sample.tokens is not None and len(sample.tokens) and len(known) >= len(pictures)
        else [image_of(picture, form.sizes) for picture in pictures]
    )


def note_start(sample: Sample) -> None:
    vars(sample).setdefault(_OF_THE_PROMPT, len(pictures_of(sample)))


def prompt_inputs(sample: Sample) -> Any:
    """`multimodal_inputs` for a sample that starts over."""
    if not (pictures := pictures_of(sample)):
        return sample.multimodal_inputs
    own = pictures[: getattr(sample, _OF_THE_PROMPT, None)]
    return {**sample.multimodal_inputs, "images": copy.deepcopy(own) or None}


def decode_ahead(sample: Sample, form: ImageFormat) -> None:
    """Blocks, so that a generator on the event loop finds its pictures decoded, and encoded for the engines."""
    for picture in pictures_of(sample):
        if isinstance(picture, Picture):
            decoding.data_uri(picture.original())
    if sample.image_spans and sample.multimodal_train_inputs is None:  # as a checkpoint holds it
        sample.multimodal_train_inputs = TrainInputs([span.image for span in sample.image_spans], form)


def set_images(sample: Sample, images: Sequence[Image], form: ImageFormat) -> None:
    sample.image_spans = placeholders.placed(sample.tokens, images, form.tower) or None
    sample.multimodal_train_inputs = TrainInputs(images, form) if images else None


def settle_images(sample: Sample, form: ImageFormat) -> None:
    """Fills `image_spans` from whatever a plugin left, and lets go of its copies. Blocks, and raises ValueError.

    A generator may have had no use for its row's images, and then its tokens have no room for them.
    """
    tokens = np.asarray(sample.tokens if sample.tokens is not None else ())
    starts, stops = placeholders.runs_of(tokens, form.marks.pad)
    untrained = np.ones(len(tokens), bool)
    if 0 < sample.response_length <= len(tokens):
        mask = np.ones(sample.response_length) if sample.loss_mask is None else np.asarray(sample.loss_mask)
        untrained[-sample.response_length :] = mask == 0 if len(mask) == sample.response_length else True
    if sample.image_spans or sample.multimodal_train_inputs or untrained[starts].any():
        set_images(sample, current_images(sample, form), form)
    # A single token is a tool's text, or what the model sampled earlier.
    is_image = untrained[starts] & (stops - starts > 1) & (tokens[starts - 1] == form.marks.start)
    if left := sorted(set(starts[is_image].tolist()) - {span.start for span in sample.image_spans or ()}):
        raise ValueError(
            f"its tokens have an image's placeholders from position {left[0]}, but multimodal_train_inputs lacks that "
            "image: it needs those of every turn, joined"
        )
    if pictures := pictures_of(sample):
        sample.multimodal_inputs = {**sample.multimodal_inputs, "images": [_shared(each) for each in pictures]}


def forget_pixels(sample: Sample) -> None:
    """For a sample that will not be trained on. Its row's images can be decoded again."""
    pictures = pictures_of(sample)
    from_files = all(isinstance(each, Picture) and isinstance(each.source, ImageFile) for each in pictures)
    if from_files and len(pictures) >= len(sample.image_spans or ()) and pictures:
        sample.image_spans = sample.multimodal_train_inputs = None
        sample.multimodal_inputs = inputs_of([picture.source for picture in pictures])


def shown_pictures(sample: Sample) -> list[PIL.Image.Image]:
    """What the model saw, or else what the sample was given."""
    if sample.image_spans:
        return [Picture(span.image) for span in sample.image_spans]
    return copy.deepcopy([each for each in pictures_of(sample) if isinstance(each, PIL.Image.Image)])


def _shared(picture: Any) -> Any:
    """The same pixels, held once for all samples."""
    if isinstance(picture, Picture):
        is_unchanged = not picture.is_loaded or image_of(picture) == picture.original()
        if is_unchanged:
            return Picture(picture.source) if picture.is_loaded else picture
    return Picture(image_of(picture)) if isinstance(picture, PIL.Image.Image) and picture.mode == "RGB" else picture
