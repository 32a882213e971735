"""The driver's connection to Ray."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator

import ray
from ray._private import ray_constants

from slimecp.cluster.private import PrivateRay
from slimecp.errors import JobError, UsageError
from slimecp.system import scoped

logger = logging.getLogger(__name__)


class _CallGate:
    """Keeps background threads out of Ray once the job has ended.

    A call during Ray's shutdown can abort the process, and one after it would start a new cluster.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open = True
        self._calls = 0

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        with self._changed:
            if not self._open:
                raise JobError("the job has ended")
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def open(self) -> None:
        self._open = True

    def close(self) -> None:
        # The actors are gone by now, so calls in progress return at once.
        with self._changed:
            self._open = False
            self._changed.wait_for(lambda: not self._calls, timeout=15)


ray_calls = _CallGate()


@contextlib.contextmanager
def ray_session() -> Iterator[bool]:
    """Joins the cluster that `ray job submit` or the user named in RAY_ADDRESS, else a private one.

    Yields whether it is private.
    """
    ray_calls.open()
    if ray.is_initialized():
        yield False
        return
    with contextlib.ExitStack() as stack:
        address = os.environ.get("RAY_ADDRESS", "local")
        if address.startswith(("http://", "https://")):
            raise UsageError(f"RAY_ADDRESS={address} takes submissions: use `ray job submit`, or unset it to run here")
        private = address in ("", "local")
        if private:
            logger.info("Starting a private Ray on this machine")
            cluster = PrivateRay()
            stack.callback(cluster.stop)
            address = cluster.address
            # These stay set: Ray keeps the first token it reads, so a later job of this process needs the same one.
            os.environ.update(cluster.environment)
            # Ray has read this one's variable at its import, and `ray.init` takes no argument for it.
            stack.enter_context(scoped.attribute(ray_constants, "ENABLE_RAY_CLUSTER", False))
        _connect(address)
        stack.callback(ray.shutdown)
        stack.callback(ray_calls.close)
        yield private


def _connect(address: str) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise JobError(f"cannot join the Ray cluster at {address}: {error}") from None
    if threading.current_thread() is threading.main_thread():
        # Ray has replaced the caller's handler by one that prints a stack dump.
        signal.signal(signal.SIGTERM, handler if callable(handler) else lambda number, _: sys.exit(128 + number))
