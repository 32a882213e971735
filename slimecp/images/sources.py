"""Where an image's bytes are. A data set's stay on disk until a sample needs them."""

import functools
import hashlib
import os
import re
import stat
import tempfile
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from slimecp.image_spans import Image
from slimecp.images import decoding

_URL = re.compile(r"https?://", re.IGNORECASE)
_INLINE = re.compile(r"(?i:data:)|(?:iVBORw0KGgo|/9j/|UklGR|R0lGOD)[^.]{40}")  # or base64 of a format's first bytes
# Under which the chat APIs, qwen-vl-utils and Hugging Face's data sets keep an image, the likeliest to be whole first.
_CONTENT_KEYS = ("bytes", "image", "image_url", "source", "data", "base64", "url", "path")
_FETCH_SECONDS, _FETCH_ATTEMPTS = 30, 3

_decoded: weakref.WeakValueDictionary[Any, Image] = weakref.WeakValueDictionary()
_DECODING = [threading.Lock() for _ in range(256)]


def content_of(item: Any) -> Any:
    """What a message's part or a column's entry holds, however deeply. None if it only marks a place."""
    while isinstance(item, Mapping):
        item = next((item[key] for key in _CONTENT_KEYS if item.get(key) is not None), None)
    return item


def is_url(content: Any) -> bool:
    return isinstance(content, str) and bool(_URL.match(content))


def inline_bytes(content: Any) -> bytes | None:
    if isinstance(content, bytes | bytearray):
        return bytes(content)
    return decoding.bytes_in(content) if isinstance(content, str) and _INLINE.match(content) else None


def local_path(content: Any, folder: Path | None = None) -> str:
    """A relative one is looked for in `folder`, and then in the working directory."""
    if not isinstance(content, str | os.PathLike) or not content:
        raise ValueError(f"must be a path, a data URI or a file's bytes, not {content!r:.60}")
    name = os.fspath(content)
    name = os.path.expanduser(unquote(name.removeprefix("file://")) if name.startswith("file://") else name)
    return os.path.abspath(beside if folder and os.path.exists(beside := os.path.join(folder, name)) else name)


def read_path(path: str) -> bytes:
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            raise ValueError("is not a file")
        decoding.check_length(status.st_size)
        return Path(path).read_bytes()
    except FileNotFoundError:
        raise ValueError("does not exist") from None
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None


def fetch(url: str) -> bytes:
    """Only for an address that a data file gives."""
    import httpx

    for _ in range(_FETCH_ATTEMPTS):
        try:
            with _client(os.getpid()).stream("GET", url) as response:
                if response.is_success:
                    data = bytearray()
                    for block in response.iter_bytes():
                        data += block
                        decoding.check_length(len(data))
                    return bytes(data)
                cause = f"status {response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = type(error).__name__
    raise ValueError(f"cannot be fetched: {cause}")


@functools.cache
def _client(_process: int) -> Any:
    import httpx

    return httpx.Client(follow_redirects=True, timeout=_FETCH_SECONDS)


def described(content: Any) -> str:
    """For a message, after the word "image". An address may carry a password or a signature."""
    if is_url(content):
        parts = urlsplit(content)
        return f" ({parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path:.200})"
    return f" ({content:.200})" if isinstance(content, str) and content and not _INLINE.match(content) else ""


class Spool:
    """A temporary file without a name, for the images that have no file of their own. Equal ones are written once."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[bytes, int] = {}
        self._lock = threading.Lock()

    def add(self, data: bytes) -> int:
        """Returns where they start."""
        digest = hashlib.sha256(data).digest()[:16]
        with self._lock:
            if digest not in self._offsets:
                offset, rest = self._file.tell(), memoryview(data)
                try:
                    while rest:
                        rest = rest[self._file.write(rest) :]
                except OSError as error:
                    raise ValueError(f"cannot be kept in {tempfile.gettempdir()} (TMPDIR): {error.strerror}") from None
                self._offsets[digest] = offset
            return self._offsets[digest]

    def finish(self) -> None:
        self._offsets = {}

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)


@dataclass(frozen=True, slots=True)
class ImageFile:
    """One image of a data file's row, checked and not yet decoded."""

    home: str | Spool  # a path, or what holds its bytes
    offset: int
    length: int
    checksum: int
    height: int  # as the model will see it
    width: int
    tokens: int
    data_file: Path
    row: int

    def decoded(self) -> Image:
        """The samples of a prompt ask at one moment, and the first decodes it for all."""
        key = self.home, self.offset, self.height, self.width
        with _DECODING[hash(key) % len(_DECODING)]:
            if (image := _decoded.get(key)) is None:
                try:
                    home = self.home
                    data = read_path(home) if isinstance(home, str) else home.read(self.offset, self.length)
                    image = _decoded[key] = decoding.decode(data, (self.height, self.width))
                except ValueError as error:
                    raise ValueError(f"{self.data_file}, row {self.row}: an image{described(home)} {error}") from None
            return image
