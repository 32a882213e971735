"""Holds back a request to stop, so that the state saved for it is that of a whole rollout."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


class StopAtOnce(KeyboardInterrupt):
    """A repeated Ctrl-C, which does not wait for a save."""


@contextmanager
def stop_deferred(wanted: bool = True) -> Iterator[None]:
    """SIGTERM or a first Ctrl-C takes effect when the block ends, even if it ends in an error."""
    if not wanted:
        yield
        return
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and received:
            received.clear()
            raise StopAtOnce
        received.append(number)
        hint = "; Ctrl-C again stops without saving" if number == signal.SIGINT else ""
        logger.info("Stopping once the trainer has finished its current work%s", hint)

    try:
        with handling(signal.SIGTERM, note), handling(signal.SIGINT, note):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def handling(number: int, handler: Callable[[int, object], None]) -> Iterator[None]:
    """A signal that is ignored, as Ctrl-C is in a shell's background job, stays so."""
    previous = signal.getsignal(number)
    if previous is not signal.SIG_IGN:
        signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
