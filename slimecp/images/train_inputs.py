"""slime's `multimodal_train_inputs`: the processor's patches, which take eight times the memory of their pixels."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimecp.image_spans import Image
from slimecp.images.format import ImageFormat

_PATCHES, _GRIDS = "pixel_values", "image_grid_thw"


class TrainInputs(MutableMapping[str, Any]):
    """Holds the images, and makes the processor's tensors only for a plugin that reads them."""

    def __init__(self, images: Sequence[Image], form: ImageFormat) -> None:
        self.images, self._format = list(images), form
        self.edited: dict[str, Any] | None = None

    def __getitem__(self, key: str) -> Any:
        import torch

        if self.edited is not None:
            return self.edited[key]
        if key == _PATCHES:
            return torch.from_numpy(np.concatenate([_patches(image, self._format) for image in self.images]))
        if key == _GRIDS:
            side = self._format.tower.patch_size
            return torch.tensor([[1, *(length // side for length in each.pixels.shape[:2])] for each in self.images])
        raise KeyError(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self.edited = {**self, key: value}

    def __delitem__(self, key: str) -> None:
        self.edited = dict(self)
        del self.edited[key]

    def __contains__(self, key: object) -> bool:
        return key in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter((_PATCHES, _GRIDS) if self.edited is None else self.edited)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def is_derived(inputs: Any) -> bool:
    """Whether it says nothing that the sample's spans do not."""
    return isinstance(inputs, TrainInputs) and inputs.edited is None


def images_in(inputs: Any, form: ImageFormat) -> list[Image]:
    """The pixels from which the processor made these patches."""
    if is_derived(inputs):
        return inputs.images
    if not isinstance(inputs, Mapping | None):
        raise ValueError(f"multimodal_train_inputs must be a dict, not {inputs!r:.60}")
    for kind, key in (("video", "pixel_values_videos"), ("audio", "input_features")):
        if inputs and inputs.get(key) is not None:
            raise ValueError(f"multimodal_train_inputs has {key}, but {kind} is not supported")
    if not inputs or inputs.get(_PATCHES) is None:
        return []
    if inputs.get(_GRIDS) is None:
        raise ValueError(f"multimodal_train_inputs has {_PATCHES} without {_GRIDS}")
    tower, patches = form.tower, _array(inputs[_PATCHES])
    grids = _array(inputs[_GRIDS]).astype(int).reshape(-1, 3)
    counts = grids.prod(axis=1)
    is_still = (grids[:, 0] == 1).all() and (grids > 0).all() and not (grids[:, 1:] % tower.merge_size).any()
    if not is_still or patches.shape != (counts.sum(), tower.patch_values):
        raise ValueError(
            f"multimodal_train_inputs has {_PATCHES} of the shape {list(patches.shape)}, which are not this model's "
            f"patches for the {_GRIDS} {grids.tolist()!s:.80}"
        )
    pieces = np.split(patches, np.cumsum(counts)[:-1])
    return [_image(piece, grid[1:] // tower.merge_size, form) for piece, grid in zip(pieces, grids, strict=True)]


def _array(values: Any) -> NDArray[np.float32]:
    return np.asarray(values.detach().cpu().float() if hasattr(values, "detach") else values, np.float32)


def _image(patches: NDArray[np.float32], tokens: NDArray[Any], form: ImageFormat) -> Image:
    (rows, columns), merge, side = tokens, form.tower.merge_size, form.tower.patch_size
    first_frame = patches.reshape(rows, columns, merge, merge, 3, -1, side, side)[..., 0, :, :]
    scaled = first_frame.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * merge * side, -1, 3)
    pixels = np.rint(scaled * np.array(form.scale.divisor, np.float32) + np.array(form.scale.offset, np.float32))
    if not (pixels.min() >= -1 and pixels.max() <= 256):  # bfloat16 may be one off
        raise ValueError(f"multimodal_train_inputs has {_PATCHES} that this model's processor cannot have made")
    return Image.of(pixels.clip(0, 255).astype(np.uint8))


def _patches(image: Image, form: ImageFormat) -> NDArray[np.float32]:
    tower, merge, side = form.tower, form.tower.merge_size, form.tower.patch_size
    offset, divisor = np.array(form.scale.offset, np.float32), np.array(form.scale.divisor, np.float32)
    scaled: NDArray[Any] = (image.pixels - offset) / divisor
    tiles = scaled.reshape(len(scaled) // tower.token_side, merge, side, -1, merge, side, 3)
    still = tiles.transpose(0, 3, 1, 4, 6, 2, 5)[..., None, :, :]
    return still.repeat(tower.frames, axis=-3).reshape(-1, tower.patch_values)
