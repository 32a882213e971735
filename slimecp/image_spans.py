"""An image as the vision tower reads it, and the tokens that stand for it in a sample."""

import hashlib
import threading
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

_HELD: "WeakValueDictionary[bytes, Image]" = WeakValueDictionary()
_LOCK = threading.Lock()


@dataclass(frozen=True)
class Image:
    """Already resized. Make one with `of`, so that a process holds equal images once, for as long as any is in use."""

    digest: bytes  # of its size and its pixels
    pixels: NDArray[np.uint8] = field(compare=False, repr=False)  # [height, width, 3], RGB, read-only

    @staticmethod
    def of(pixels: NDArray[np.uint8]) -> "Image":
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise ValueError(f"an image must be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}")
        own = np.array(pixels, order="C")
        own.flags.writeable = False
        content = hashlib.sha256(repr(own.shape).encode())
        content.update(own.data)
        image = Image(content.digest()[:16], own)
        with _LOCK:
            return _HELD.setdefault(image.digest, image)

    def __deepcopy__(self, _: Any) -> Self:
        return self


@dataclass(frozen=True)
class ImageSpan:
    """The run of placeholder tokens whose embeddings are an image's features, row by row.

    A placeholder outside every span, as one that the model sampled, is text.
    """

    start: int  # in the sample's tokens
    rows: int  # of tokens, each a square of `Tower.token_side` pixels
    columns: int
    image: Image

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def stop(self) -> int:
        return self.start + self.tokens
