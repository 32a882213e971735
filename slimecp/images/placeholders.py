"""An image is one placeholder token in a tokenised prompt, and one for each of its features in a sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimecp.blocks import Tower
from slimecp.image_spans import Image, ImageSpan


def runs_of(tokens: NDArray[Any], pad: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Where each run of that token starts, and where it stops."""
    edges = np.flatnonzero(np.diff(tokens == pad, prepend=False, append=False))
    return edges[::2], edges[1::2]


def repeats(tokens: Sequence[int], images: Sequence[Image], tower: Tower) -> NDArray[np.intp]:
    """How often each token of a prompt stands in the sample."""
    (places,) = np.nonzero(np.asarray(tokens) == tower.image_token)
    if len(places) != len(images):
        raise ValueError(f"the prompt has {len(places)} image placeholders, but there are {len(images)} images")
    counts = np.ones(len(tokens), np.intp)
    counts[places] = [_span(0, image, tower).tokens for image in images]
    return counts


def placed(tokens: Sequence[int], images: Sequence[Image], tower: Tower) -> list[ImageSpan]:
    """Each image takes the next run of its own length. Others are passed over, since a model may sample the token."""
    runs = zip(*(edges.tolist() for edges in runs_of(np.asarray(tokens), tower.image_token)), strict=True)
    spans = []
    for number, image in enumerate(images, start=1):
        length = _span(0, image, tower).tokens
        if (found := next((start for start, stop in runs if stop - start == length), None)) is None:
            raise ValueError(
                f"image {number} of {len(images)} needs a run of {length} placeholders (token id {tower.image_token}) "
                "in `tokens`, as the processor writes them; the tokens may come from the tokenizer, or have been cut"
            )
        spans.append(_span(found, image, tower))
    return spans


def _span(start: int, image: Image, tower: Tower) -> ImageSpan:
    height, width, _ = image.pixels.shape
    return ImageSpan(start, height // tower.token_side, width // tower.token_side, image)
