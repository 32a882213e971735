"""The driver's connection to Ray."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from unittest import mock

import ray
from ray._private import ray_constants

from slimecp.cluster.private import PrivateRay
from slimecp.errors import JobError

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def ray_session() -> Iterator[bool]:
    """Joins the cluster that `ray job submit` or the user named in RAY_ADDRESS, else a private one.

    Yields whether it is private.
    """
    if ray.is_initialized():
        yield False
        return
    with contextlib.ExitStack() as stack:
        address = os.environ.get("RAY_ADDRESS", "local")
        private = address in ("", "local")
        if private:
            logger.info("Starting a private Ray on this machine")
            cluster = PrivateRay()
            stack.callback(cluster.stop)
            address = cluster.address
            # These stay set: Ray keeps the first token it reads, so a later job of this process needs the same one.
            os.environ.update(cluster.environment)
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))  # read at import
        _connect(address)
        stack.callback(ray.shutdown)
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
