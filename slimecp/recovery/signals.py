"""Holds back a request to stop, so that the state saved for it is that of a whole rollout."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slimecp.system.stop_signals import STOP_SIGNALS, handling

logger = logging.getLogger(__name__)


class StopAtOnce(KeyboardInterrupt):
    """A repeated Ctrl-C, which does not wait for a save."""


@contextmanager
def stop_deferred(wanted: bool = True, on_request: Callable[[], None] = lambda: None) -> Iterator[None]:
    """SIGTERM, SIGHUP or a first Ctrl-C takes effect when the block ends, even if it ends in an error."""
    if not wanted:
        yield
        return
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and received:
            received.clear()
            raise StopAtOnce
        received.append(number)
        on_request()
        hint = "; Ctrl-C again stops without saving" if number == signal.SIGINT else ""
        logger.info("Stopping once the trainer has finished its current work%s", hint)

    try:
        with handling((*STOP_SIGNALS, signal.SIGINT), note):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
