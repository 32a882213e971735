"""Says where in the user's code something went wrong."""

import traceback
from collections.abc import Iterable
from pathlib import Path

from slimecp.errors import JobError, UsageError

_PACKAGE = str(Path(__file__).parents[1])


def describe_exception(error: BaseException) -> str:
    """The exception, then the frames of the user's code that it passed through."""
    if isinstance(error, JobError | UsageError):
        return str(error)
    return f"{type(error).__name__}: {error}{_places(traceback.extract_tb(error.__traceback__))}"


def _places(frames: Iterable[traceback.FrameSummary]) -> str:
    theirs = [
        each for each in frames if not each.filename.startswith(_PACKAGE + "/") and "importlib" not in each.filename
    ]
    return "".join(f"\n  at {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in theirs[-8:])
