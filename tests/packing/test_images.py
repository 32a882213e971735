"""From a sample's images to its sequence, and what sequences with equal tokens share."""

import copy
import pickle
import weakref

import numpy as np
import pytest

from harness.image_oracle import PLACEHOLDER, SHAPE, random_image, sequence_of
from harness.training import trainer_config
from slimecp.config.tower import VISION_SPEC
from slimecp.errors import JobError
from slimecp.image_spans import Image, ImageSpan
from slimecp.packing import to_sequences
from slimecp.packing.prefixes import Prefixes
from slimecp.sample import Sample


def test_equal_pixels_are_held_once_and_only_while_in_use():
    pixels = np.arange(32 * 64 * 3).astype(np.uint8).reshape(32, 64, 3)
    image = Image.of(pixels)
    assert Image.of(np.asfortranarray(pixels)) is image is copy.deepcopy(image)
    assert Image.of(pixels.reshape(64, 32, 3)) != image
    assert len(pickle.dumps([ImageSpan(start, 1, 2, image) for start in range(8)])) < 1.5 * pixels.nbytes
    held = weakref.ref(image)
    del image
    assert held() is None


def test_a_prefix_ends_where_images_differ():
    first, second, third = (random_image(2, 5, seed) for seed in range(3))
    text = list(range(20))
    images = [(first, second), (second, first), (first, third), ([PLACEHOLDER] * 10, first), (first, second)]
    sequences = [sequence_of([text, one, text, other, text], [[n]], n) for n, (one, other) in enumerate(images)]
    prefixes = Prefixes(sequences, eager=True)
    assert [prefixes.arranged([0, other])[1][1] for other in range(1, 5)] == [20, 50, 20, 80]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, None),
        ({"tokens": [1, PLACEHOLDER, 3, 4]}, "image 0 needs 2 placeholders .* from token 1"),
        ({"tokens": [1, PLACEHOLDER]}, "may have been cut"),
        ({"image_spans": [ImageSpan(1, 2, 1, random_image(1, 2, 0))]}, "32 x 64 pixels, but its tokens cover 64 x 32"),
        ({"image_spans": [ImageSpan(1, 1, 2, random_image(1, 2, 0))] * 2}, "image 1 starts at token 1, before token 3"),
    ],
)
def test_images_must_fit_their_tokens(checkpoint, fields, message):
    folder, spans = checkpoint("qwen3_5", **SHAPE), [ImageSpan(1, 1, 2, random_image(1, 2, 0))]
    usual = {"tokens": [1, PLACEHOLDER, PLACEHOLDER, 4], "image_spans": spans}
    samples = [Sample(index=7, response_length=1, reward=1.0, **usual | fields)]
    config = trainer_config(folder, "--spec", *VISION_SPEC)
    if message is None:
        assert to_sequences(samples, config)[0].image_spans == tuple(spans)
        config, message = trainer_config(folder), "only with --multimodal-keys"
    with pytest.raises(JobError, match=f"sample 7: .*{message}"):
        to_sequences(samples, config)
