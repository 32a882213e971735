"""Errors that the command line shows as a message instead of a traceback."""

import re
import signal

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def printable(text: str) -> str:
    """Spells out control characters, with which a model's or a tool's text could command the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Message(Exception):
    def __str__(self) -> str:
        return printable(super().__str__())


class UsageError(_Message):
    """A mistake in the user's flags, files or plugins. The command exits with status 2."""


class JobError(_Message):
    """A failure of a running job whose message already names the cause. The command exits with status 1."""


class TrainerLost(JobError):
    """A trainer rank died, hung or lost its peers, for no reason that would make new ranks fail alike."""


class NotFinite(JobError):
    """Steps keep being skipped. None of them was applied, so the trainer's state can still be saved."""


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, raised like Ctrl-C so that whatever cleans up after one cleans up after all."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        self.number = signal.Signals(number)


class Cancelled(JobError):
    """Generation was ended from outside, usually because of another error."""
