"""From an image file's bytes to pixels, and back. A ValueError's message completes "the image ..."."""

import asyncio
import base64
import functools
import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageOps

from slimecp.image_spans import Image
from slimecp.images.format import Size

MOST_BYTES = 2**27
MOST_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow knows more, and runs a program for one of them
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF's orientations
_JPEG_END = b"\xff\xd9"

_uris: WeakKeyDictionary[Image, str] = WeakKeyDictionary()


def image_threads() -> ThreadPoolExecutor:
    """Not the event loop's own pool, where a batch of images would hold up aborts."""
    return _threads(os.getpid())


@functools.cache
def _threads(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(16, 2 * len(os.sched_getaffinity(0))), thread_name_prefix="images")


async def off_the_loop[Result](work: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.get_running_loop().run_in_executor(image_threads(), work, *arguments)


def upright_size(data: bytes) -> Size:
    """Also checks that the file is whole, as far as that shows without decoding it."""
    with _opened(data) as picture:
        width, height = picture.size
        if picture.format == "PNG" and b"eXIf" not in data:  # its own reader would decode it all in search of one
            exif = PIL.Image.Image.getexif(picture)
            picture.verify()
        else:
            exif = picture.getexif()
            if picture.format != "WEBP" and not data.endswith(_JPEG_END):  # opening a WebP has checked its length
                picture.load()
        return (width, height) if exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS else (height, width)


def decode(data: bytes, size: Size | None = None) -> Image:
    with _opened(data) as picture:
        return as_image(picture, size)


def as_image(picture: PIL.Image.Image, size: Size | None = None) -> Image:
    """Upright, on white where it is transparent, and of that size."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # converting would clip it at 255
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    return Image.of(np.asarray(picture.resize(size[::-1], PIL.Image.Resampling.BICUBIC) if size else picture))


def data_uri(image: Image) -> str:
    """A lossless PNG, which is made once and kept for as long as the image is."""
    if (uri := _uris.get(image)) is None:
        PIL.Image.fromarray(image.pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
        uri = _uris.setdefault(image, f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    return uri


def thumbnail_uri(picture: PIL.Image.Image, longest_side: int) -> str:
    small = picture.convert("RGB")
    small.thumbnail((longest_side, longest_side))
    small.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def bytes_in(text: str) -> bytes:
    """Of a data URI, or of bare base64, which may be broken into lines and may lack its padding."""
    check_length(len(text) * 3 // 4)
    encoded = unquote(text.partition(",")[2]) if text[:5].lower() == "data:" else text
    try:
        return base64.b64decode(encoded + "==", altchars=b"-_" if "-" in encoded or "_" in encoded else None)
    except ValueError:
        raise ValueError("is not valid base64") from None


def check_length(length: int) -> None:
    if length > MOST_BYTES:
        raise ValueError(f"is larger than the limit of {MOST_BYTES >> 20} MiB")


@contextmanager
def _opened(data: bytes) -> Iterator[PIL.Image.Image]:
    check_length(len(data))
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise PIL.Image.DecompressionBombError
            yield picture
    except PIL.Image.DecompressionBombError:
        raise ValueError(f"has more than the limit of {MOST_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise ValueError("is damaged, or is no PNG, JPEG, WebP, GIF, BMP or TIFF file") from None
    except Exception as error:  # each of Pillow's readers has errors of its own
        raise ValueError(f"is damaged: {error}") from None
