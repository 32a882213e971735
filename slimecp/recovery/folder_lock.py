"""Keeps a second job out of the folders that this one saves to."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from slimecp.errors import UsageError
from slimecp.system.detach import STOP_SECONDS

logger = logging.getLogger(__name__)

_FILE = ".lock"
_ENDING = ", which is ending"


class FolderLock:
    """A context manager. The kernel holds the locks for this process, so a job that is killed leaves none behind."""

    def __init__(self, folders: Mapping[str, str | Path | None]) -> None:
        """`folders` are by the flag that names each."""
        self._folders = {flag: Path(folder) for flag, folder in folders.items() if folder}
        self._holder = f"process {os.getpid()} on {socket.gethostname()}"
        self._files: list[int] = []
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            for flag, folder in self._folders.items():
                if not folder.exists():
                    undo.callback(_remove_if_empty, folder)
                try:
                    file = _acquire(flag, folder)
                except OSError as error:
                    raise UsageError(f"{flag} {folder}: {error}") from None
                undo.callback(os.close, file)
                undo.callback((folder / _FILE).unlink, missing_ok=True)
                self._files.append(file)
            self._write(self._holder)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._files = []
        with contextlib.suppress(OSError):
            self._undo.close()

    def announce_end(self) -> None:
        """From now on another job waits for the folders, as one does that is submitted right after a stop."""
        self._write(self._holder + _ENDING)

    def _write(self, text: str) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):  # a full disk is reported where it matters
                os.ftruncate(file, os.pwrite(file, text.encode(), 0))


def _acquire(flag: str, folder: Path) -> int:
    path, deadline = folder / _FILE, None
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        if _try_lock(file, folder):
            with contextlib.suppress(FileNotFoundError):  # its last holder may have removed it since it was opened
                if os.path.samestat(os.fstat(file), path.stat()):
                    return file
            os.close(file)
            continue
        holder = os.pread(file, 400, 0).decode(errors="replace") or "one that has just started"
        os.close(file)
        if not holder.endswith(_ENDING) or (deadline and time.monotonic() > deadline):
            raise UsageError(f"{flag} {folder} is in use by another job ({holder}); stop that one, or save elsewhere")
        if deadline is None:
            deadline = time.monotonic() + STOP_SECONDS
            logger.info("Waiting for %s to leave %s", holder.removesuffix(_ENDING), folder)
        time.sleep(0.5)


def _try_lock(file: int, folder: Path) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock's, it does not pass to a plugin's forks
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        logger.warning("%s cannot be locked (%s), so nothing keeps a second job out of it", folder, error.strerror)
    return True


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
