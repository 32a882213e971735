"""Checks that a sample's images are where its tokens have room for them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from slimecp.blocks import Tower
from slimecp.image_spans import ImageSpan
from slimecp.sample import Sample


def checked_spans(sample: Sample, tokens: NDArray[np.int32], tower: Tower | None) -> tuple[ImageSpan, ...]:
    """Raises ValueError if training would not see what the engine saw."""
    spans, given = tuple(sample.image_spans or ()), sample.multimodal_train_inputs
    has_pixels = not spans and isinstance(given, Mapping) and given.get("pixel_values") is not None
    if not (spans or has_pixels):
        return ()
    if tower is None:
        raise ValueError("it has images, and a job takes those only with --multimodal-keys")
    if not spans:
        raise ValueError("it has multimodal_train_inputs, but no image_spans that place them among its tokens")
    end = 0
    for number, span in enumerate(spans):
        size = span.rows * tower.token_side, span.columns * tower.token_side
        if (found := span.image.pixels.shape[:2]) != size:
            raise ValueError(
                f"image {number} is {found[0]} x {found[1]} pixels, but its tokens cover {size[0]} x {size[1]}"
            )
        if span.start < end:
            raise ValueError(f"image {number} starts at token {span.start}, before token {end}")
        if span.stop > len(tokens) or (tokens[span.start : span.stop] != tower.image_token).any():
            raise ValueError(
                f"image {number} needs {span.tokens} placeholders (token id {tower.image_token}) from token "
                f"{span.start} on; the tokens may have been cut or changed since"
            )
        end = span.stop
    return spans
