"""How a checkpoint wants its images: their sizes, and the tokens that stand for them."""

import functools
import math
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from slimecp.blocks import Tower
from slimecp.config.architecture import read_architecture, read_config_json
from slimecp.config.tower import PixelScale, asks_for_images, processor_settings
from slimecp.errors import UsageError

PAD = "<|image_pad|>"
PLACEHOLDER = f"<|vision_start|>{PAD}<|vision_end|>"  # what Qwen3.5's template writes for an image
VIDEO_PAD = "<|video_pad|>"
TAG = "<image>"  # as data sets write it
SIZE_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_MOST_ASPECT = 200  # the processor refuses more

type Size = tuple[int, int]  # height and width


class Marks(NamedTuple):
    """Token ids."""

    start: int
    pad: int
    end: int
    video_pad: int

    @classmethod
    def of(cls, folder: Path) -> "Marks":
        config = read_config_json(folder)
        released = {"vision_start": 248053, "image": 248056, "vision_end": 248054, "video": 248057}
        return cls(*(config.get(f"{name}_token_id", usual) for name, usual in released.items()))


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of Qwen3.5's releases."""

    token_side: int = 32
    least_pixels: int = 2**16
    most_pixels: int = 2**24

    def fitted(self, size: Size, options: Mapping[str, Any] | None = None) -> Size:
        """One that the engine's processor leaves alone, so that an image is resized once, and only here."""
        given = {name: value for name in SIZE_OPTIONS if (value := (options or {}).get(name)) is not None}
        for name, value in given.items():
            if not isinstance(value, int | float) or not 1 <= value < 2**40:
                raise ValueError(f"has the {name} {value!r:.40}, which is not a positive number")
        if ("resized_height" in given) != ("resized_width" in given):
            raise ValueError("needs both resized_height and resized_width, or neither")
        wanted = given.get("resized_height", size[0]), given.get("resized_width", size[1])
        limits = given.get("min_pixels", self.least_pixels), given.get("max_pixels", self.most_pixels)
        fitted = self._rounded(wanted, *limits)
        for _ in range(4):
            if fitted == (fitted := self._rounded(fitted, self.least_pixels, self.most_pixels)):
                return fitted
        raise ValueError(
            f"is {size[1]} x {size[0]} pixels, and no size of that shape has between {self.least_pixels:,} and "
            f"{self.most_pixels:,}, as the model's processor requires"
        )

    def tokens(self, size: Size) -> int:
        return size[0] * size[1] // self.token_side**2

    def _rounded(self, size: Size, least: float, most: float) -> Size:
        if max(size) > _MOST_ASPECT * min(size):
            raise ValueError(f"is {size[1]} x {size[0]} pixels: one side may be at most {_MOST_ASPECT} times the other")
        side, area = self.token_side, size[0] * size[1]
        rows, columns = (round(length / side) for length in size)
        if rows * columns * side**2 > most:
            rows, columns = (max(1, math.floor(length / math.sqrt(area / most) / side)) for length in size)
        elif rows * columns * side**2 < least:
            rows, columns = (math.ceil(length * math.sqrt(least / area) / side) for length in size)
        return rows * side, columns * side


@dataclass(frozen=True)
class ImageFormat:
    tower: Tower
    sizes: Sizes
    scale: PixelScale
    marks: Marks


def job_format(args: Namespace) -> ImageFormat | None:
    """None in a job without images."""
    return checkpoint_format(str(args.hf_checkpoint)) if args.hf_checkpoint and asks_for_images(vars(args)) else None


def job_sizes(args: Namespace) -> Sizes | None:
    """`slimecp data` may have been given no model."""
    form = job_format(args)
    return form.sizes if form else Sizes() if asks_for_images(vars(args)) else None


@functools.cache
def checkpoint_format(checkpoint: str) -> ImageFormat:
    folder = Path(checkpoint)
    if (tower := read_architecture(folder).vision) is None:
        raise UsageError(f"--multimodal-keys: {folder} has no vision tower; Qwen3.5 has one")
    scale, settings = PixelScale.of(folder), processor_settings(folder)
    size = settings.get("size") or {}
    # The last of each are what transformers assumes.
    least = settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or 56 * 56
    most = settings.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or 28 * 28 * 1280
    return ImageFormat(tower, Sizes(tower.token_side, least, most), scale, Marks.of(folder))
