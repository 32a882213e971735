"""The signals that ask a job to save and end: a scheduler's, and that of a closed terminal."""

import os
import select
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

type Handler = Callable[[int, object], None]


@contextmanager
def handling(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    """A signal that is ignored, as SIGHUP is under nohup and Ctrl-C in a shell's background job, stays so."""

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGHUP:
            drop_unread_output()
        handler(number, frame)

    previous = {number: signal.getsignal(number) for number in numbers}
    try:
        for number in previous:
            if previous[number] is not signal.SIG_IGN or number == signal.SIGTERM:
                signal.signal(number, handle)
        yield
    finally:
        for number in previous:
            signal.signal(number, previous[number])


def ignore_stop_signals() -> None:
    """Unlike SIG_IGN, this does not pass to the programs that the process starts."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def drop_unread_output() -> None:
    """A write to a closed terminal or pipe raises an error, which would cut a save short."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, select.POLLERR | select.POLLHUP)
    for descriptor, _ in poll.poll(0):
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
