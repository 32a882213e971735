"""Finds a row's images, marks their places in its text, and checks each without keeping its pixels."""

import re
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from slimecp.data.files import Row
from slimecp.data.files.literals import parse_structure
from slimecp.data.messages import Messages
from slimecp.errors import UsageError
from slimecp.images import decoding, sources
from slimecp.images.format import PAD, PLACEHOLDER, TAG, VIDEO_PAD, Sizes
from slimecp.images.sources import ImageFile, Spool

_PART = "\0image\0"  # stands for an image among a message's parts, until all the places are known
_PLACES = re.compile("|".join(map(re.escape, (_PART, TAG, PLACEHOLDER))))
_ROWS_IN_FLIGHT = 32

type Receiver = Callable[[tuple[ImageFile, ...]], None]


class RowImages:
    """Of one data file. Several rows' images are checked at once, since they may lie on a slow disk or on the web."""

    def __init__(self, sizes: Sizes, column: str | None) -> None:
        self._sizes, self._column = sizes, column
        self._parts: list[Mapping[str, Any]] = []
        self._pending: deque[tuple[list[Future[ImageFile]], Receiver]] = deque()
        self._has_column = False
        self._first_without: UsageError | None = None

    def mark_part(self, part: Mapping[str, Any]) -> str:
        """For `clean_messages`, before `marked` is called for that row."""
        self._parts.append(part)
        return _PART

    def marked(self, row: Row, content: str | Messages, receive: Receiver) -> str | Messages:
        """With a placeholder for each image. `receive` gets the images later, by the end of `finish`."""
        parts, self._parts = self._parts, []
        texts = [content] if isinstance(content, str) else [message["content"] for message in content]
        places = [place for text in texts for place in _PLACES.findall(text)]
        if not (items := self._items(row, places, parts)):
            return content
        texts = [_PLACES.sub(PLACEHOLDER, text) for text in texts]
        if sum(text.count(PAD) for text in texts) > len(items) or any(VIDEO_PAD in text for text in texts):
            raise row.error(f"beside its images, the text has {PAD} or {VIDEO_PAD}, which the engines cannot read")
        spool, submit = self._spool, decoding.image_threads().submit
        self._pending.append(([submit(self._checked, row, *each, spool) for each in enumerate(items, 1)], receive))
        self._deliver(keep=_ROWS_IN_FLIGHT)
        if isinstance(content, str):
            return texts[0]
        return [message | {"content": text} for message, text in zip(content, texts, strict=True)]

    def finish(self) -> None:
        self._deliver(keep=0)
        if self._first_without and not self._has_column:
            raise self._first_without
        if "_spool" in vars(self):
            self._spool.finish()

    @cached_property
    def _spool(self) -> Spool:
        return Spool()

    def _deliver(self, keep: int) -> None:
        while len(self._pending) > keep:
            checks, receive = self._pending.popleft()
            receive(tuple(check.result() for check in checks))

    def _items(self, row: Row, places: list[str], parts: list[Mapping[str, Any]]) -> list[Any]:
        """A part that holds no image, and each tag, takes the column's next."""
        column = self._column_items(row)
        if column is None and not parts:  # a row of text, in which the tag is a word like any other
            if places and self._column and not self._first_without:
                problem = f"there is no key {self._column!r} (--multimodal-keys)"
                self._first_without = row.error(f"{problem}; the row has {', '.join(map(repr, row.keys))}")
            return []
        remaining = iter(parts)
        slots = [next(remaining, {}) if place == _PART else {} for place in places]
        empty = [position for position, slot in enumerate(slots) if sources.content_of(slot) is None]
        if len(empty) != len(column or ()) and (empty or not parts):
            held = f"{self._column!r} (--multimodal-keys) has {len(column or ())} images"
            raise row.error(f"the text has {len(empty)} {TAG} tags, but {held if self._column else 'no images'}")
        for position, item in zip(empty, column or (), strict=False):
            slots[position] = {**slots[position], **(item if isinstance(item, Mapping) else {"image": item})}
        return slots

    def _column_items(self, row: Row) -> list[Any] | None:
        self._has_column |= self._column in row.keys or self._column in row.values
        value = row.values.get(self._column or "")
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            try:
                value = parse_structure(value)
            except ValueError as error:
                raise row.error(f"{self._column!r} (--multimodal-keys) is {error}") from None
        if value is None or value == "" or value != value:
            return None
        return value if isinstance(value, list) else [value]

    def _checked(self, row: Row, number: int, item: Mapping[str, Any], spool: Spool) -> ImageFile:
        content = sources.content_of(item)
        try:
            if kind := next((kind for kind in ("video", "audio") if kind in str(item.get("type"))), None):
                raise ValueError(f"is {kind}, which is not supported")
            data = sources.fetch(content) if sources.is_url(content) else sources.inline_bytes(content)
            path = sources.local_path(content, row.path.parent) if data is None else None
            data = sources.read_path(path) if path else data or b""
            size = self._sizes.fitted(decoding.upright_size(data), item)
            offset = 0 if path else spool.add(data)
        except ValueError as error:
            raise row.error(f"image {number}{sources.described(content)} {error}") from None
        tokens = self._sizes.tokens(size)
        return ImageFile(path or spool, offset, len(data), zlib.crc32(data), *size, tokens, row.path, row.number)
