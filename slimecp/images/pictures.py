"""Plugins know images as Pillow's. Each sample has its own, which take no memory until a plugin reads them."""

from collections.abc import Mapping
from typing import Any

import PIL.Image
from PIL import ImageOps

from slimecp.image_spans import Image
from slimecp.images import decoding, sources
from slimecp.images.format import Sizes
from slimecp.images.sources import ImageFile


class Picture(PIL.Image.Image):
    """Pillow calls `load` before it touches any pixel, as it does for a file that it has opened."""

    def __init__(self, source: ImageFile | Image) -> None:
        super().__init__()
        self.source, self._decoded = source, source if isinstance(source, Image) else None
        self.is_loaded = False  # once it is, a plugin may have drawn on it
        height, width = source.pixels.shape[:2] if isinstance(source, Image) else (source.height, source.width)
        self._mode, self._size = "RGB", (width, height)

    def original(self) -> Image:
        """Blocks, the first time."""
        if self._decoded is None:
            assert isinstance(self.source, ImageFile)
            self._decoded = self.source.decoded()
        return self._decoded

    def load(self) -> Any:
        if not self.is_loaded:
            self.im, self.is_loaded = PIL.Image.fromarray(self.original().pixels).im, True
        return super().load()

    def __deepcopy__(self, _: Any) -> PIL.Image.Image:
        return self.copy() if self.is_loaded else Picture(self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return Picture, (image_of(self),)


def image_of(item: Any, sizes: Sizes | None = None) -> Image:
    """Of what a plugin gives: a picture, a path, a data URI, bytes, or a message's part that holds one of those."""
    content, options = sources.content_of(item), item if isinstance(item, Mapping) else None
    try:
        if sources.is_url(content):
            raise ValueError("is an address, and those are fetched only where a data file gives them")
        if isinstance(content, PIL.Image.Image):
            own = content.height, content.width
            if not isinstance(content, Picture) or content.is_loaded:
                content = ImageOps.exif_transpose(content)
                return decoding.as_image(content, sizes.fitted(content.size[::-1], options) if sizes else None)
            if sizes and (size := sizes.fitted(own, options)) != own:
                return decoding.as_image(content, size)
        else:
            data = sources.inline_bytes(content) or sources.read_path(sources.local_path(content))
            return decoding.decode(data, sizes.fitted(decoding.upright_size(data), options) if sizes else None)
    except ValueError as error:
        raise ValueError(f"an image{sources.described(content)} {error}") from None
    return content.original()
