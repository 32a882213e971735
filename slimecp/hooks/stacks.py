"""Says where the user's code failed, waits or runs."""

import asyncio
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from slimecp.errors import JobError, UsageError

_PACKAGE = f"{Path(__file__).parents[1]}/"
_MACHINERY = (_PACKAGE, f"{Path(asyncio.__file__).parent}/", str(Path(asyncio.__file__).parents[1] / "threading.py"))
_SHOWN_AT_EACH_END = 4  # the plugin is at one end of a deep stack, and the cause at the other


def describe_exception(error: BaseException) -> str:
    """The exception, then the frames of the user's code that it passed through."""
    if isinstance(error, JobError | UsageError):
        return str(error)
    return f"{type(error).__name__}: {error}{_places(traceback.extract_tb(error.__traceback__))}"


def task_stack(task: asyncio.Task[Any]) -> str:
    return _places(traceback.StackSummary.extract(_awaiting(task.get_coro())))


def thread_stack(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return _places(traceback.extract_stack(frame)) if frame else ""


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    """`Task.get_stack` gives only the outermost frame of a task that waits."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


def _places(frames: Iterable[traceback.FrameSummary]) -> str:
    theirs = [each for each in frames if not each.filename.startswith(_MACHINERY) and "importlib" not in each.filename]
    del theirs[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END]
    return "".join(f"\n  at {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in theirs)
