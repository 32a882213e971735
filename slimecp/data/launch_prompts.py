"""Gives a data source that is opened again, after the trainer's restart, the prompts that it read at launch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from slimecp.data.prompts import Prompt, PromptFile
from slimecp.errors import JobError

_read: ContextVar[dict[str, list[Prompt]] | None] = ContextVar("read", default=None)


class LaunchPrompts:
    def __init__(self, path: str | None) -> None:
        self._path, self._version = path, _version(path)
        self._read: dict[str, list[Prompt]] = {}

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Around the data source's constructor."""
        if not self._read and _version(self._path) != self._version:
            raise JobError(
                f"--prompt-data {self._path} has changed since the launch, and the data source reads it by itself. "
                "To go on with the new file, resume the job"
            )
        token = _read.set(self._read)
        try:
            yield
        finally:
            _read.reset(token)


def as_at_launch(file: PromptFile, load: Callable[[], list[Prompt]]) -> list[Prompt]:
    """Outside a data source's constructor, it just loads them."""
    if (read := _read.get()) is None:
        return load()
    if (key := repr(file)) not in read:
        read[key] = load()
    return list(read[key])


def _version(path: str | None) -> tuple[int, int] | None:
    if path is None or not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
