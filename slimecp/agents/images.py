"""The images of an agent's session.

Two images of one size have equal tokens. So within a session each image is a mark of its own in the messages' text, and
a negative number of its own among the tokens. Histories and prefixes then tell images apart with no further help.
"""

import hashlib
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from slimecp.agents.token_tree import Tokens, as_tokens
from slimecp.image_spans import Image
from slimecp.images import decoding, sources
from slimecp.images.format import ImageFormat
from slimecp.images.pictures import Picture
from slimecp.images.samples import set_images
from slimecp.sample import Sample

_IMAGE_TYPES = ("image", "image_url", "input_image")
_TEXT_TYPES = ("text", "input_text")
_NESTING_KEYS = ("messages", "input", "content", "output")


class FarTooLong(Exception):
    """Tokenising takes some hundred bytes of memory for each byte of text, and a tool may dump any file."""


class SessionImages:
    def __init__(self, form: ImageFormat) -> None:
        self._format = form
        self._images: list[Image] = []
        self._numbers: dict[bytes, int] = {}  # by the hash of what the agent sent
        self._stem = f"image_{secrets.token_hex(8)}_"  # which the model never sees, so no text can hold it
        self._mark = re.compile(rf"<{self._stem}(\d+)>")
        self._lock = threading.Lock()

    def take_from(self, body: dict[str, Any], context: int | None) -> None:
        """Puts marks in place of a request's images. Blocks, and raises ValueError."""
        room = context or float("inf")
        for blocks in block_lists(body):
            merged: list[Any] = []
            follows_image = False
            for block in blocks:
                kind = block.get("type") if isinstance(block, dict) else None
                if kind in _IMAGE_TYPES:
                    number = self._number(block, room)
                    room -= self._length(self._images[number].pixels.shape[:2])
                    block = {"type": "text", "text": f"<{self._stem}{number}>"}
                # A template writes an image and the text around it as one message, with nothing between them.
                if merged and _is_text(merged[-1]) and _is_text(block) and (kind in _IMAGE_TYPES or follows_image):
                    block = {"type": "text", "text": merged.pop()["text"] + block["text"]}
                merged.append(block)
                follows_image = kind in _IMAGE_TYPES
            blocks[:] = merged

    def encode(self, text: str, encode_text: Callable[[str], Tokens]) -> Tokens:
        marks, pieces = self._format.marks, []
        for position, piece in enumerate(self._mark.split(text)):
            if position % 2:
                length = self._length(self._images[int(piece)].pixels.shape[:2])
                pieces.append(as_tokens([marks.start, *[-1 - int(piece)] * length, marks.end]))
            else:
                pieces.append(encode_text(piece))
        return np.concatenate(pieces)

    def plain(self, tokens: Tokens) -> Tokens:
        """As the model reads them."""
        return as_tokens(np.where(tokens < 0, self._format.marks.pad, tokens))

    def uris(self, tokens: Tokens) -> list[str]:
        return [decoding.data_uri(image) for image in self._among(tokens)]

    def fill(self, sample: Sample) -> None:
        tokens = as_tokens(sample.tokens)
        if images := self._among(tokens):
            sample.tokens = self.plain(tokens).tolist()
            set_images(sample, images, self._format)
            sample.multimodal_inputs = {"images": [Picture(image) for image in images], "videos": None}

    def _among(self, tokens: Tokens) -> list[Image]:
        firsts = tokens[1:][(tokens[1:] < 0) & (tokens[:-1] >= 0)]
        return [self._images[-1 - number] for number in firsts]

    def _length(self, size: Any) -> int:
        return self._format.sizes.tokens(size)

    def _number(self, block: Mapping[str, Any], room: float) -> int:
        content = sources.content_of(block)
        if not isinstance(content, str) or not (content[:5].lower() == "data:" or _is_base64(block)):
            raise ValueError("an image must come as base64 or a data URI: no address is fetched, and no file opened")
        key = hashlib.sha256(content.encode(errors="replace")).digest()
        with self._lock:
            if key in self._numbers:
                return self._numbers[key]
            try:
                data = decoding.bytes_in(content)
                size = self._format.sizes.fitted(decoding.upright_size(data))
                if self._length(size) > room:  # a small file may hold a great many pixels
                    raise FarTooLong("prompt is too long: its images alone outgrow the context")
                image = decoding.decode(data, size)
            except ValueError as error:
                raise ValueError(f"an image {error}") from None
            decoding.data_uri(image)  # now, off the event loop
            if image not in self._images:
                self._images.append(image)
            return self._numbers.setdefault(key, self._images.index(image))


def refuse_other_media(body: dict[str, Any]) -> None:
    for blocks in block_lists(body):
        for kind in (str(block.get("type")) for block in blocks if isinstance(block, dict)):
            if medium := next((medium for medium in ("video", "audio") if medium in kind), None):
                raise ValueError(f"content of the type {kind!r:.40} is not served: {medium} is not supported")


def block_lists(holder: Any) -> Iterator[list[Any]]:
    """The lists of messages, items and blocks in any API's request. A tool call's arguments are none of those."""
    for key in _NESTING_KEYS if isinstance(holder, dict) else ():
        if isinstance(blocks := holder.get(key), list):
            yield blocks
            for block in blocks:
                yield from block_lists(block)


def _is_base64(block: Mapping[str, Any]) -> bool:
    return isinstance(source := block.get("source"), dict) and source.get("type") == "base64"


def _is_text(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in _TEXT_TYPES and isinstance(block.get("text"), str)
