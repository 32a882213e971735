"""Blocking calls run side by side.

Unlike an executor's, these threads are never joined, so a call that hangs delays neither an error nor exit.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, as_completed
from functools import partial
from typing import Any


def in_background[R](call: Callable[[], R]) -> Future[R]:
    outcome: Future[R] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def concurrently(*calls: Callable[[], Any]) -> list[Any]:
    """Returns the results in order, or raises the first error at once."""
    outcomes = [in_background(call) for call in calls]
    for outcome in as_completed(outcomes):
        outcome.result()
    return [outcome.result() for outcome in outcomes]


def for_each[T, R](items: Iterable[T], call: Callable[[T], R]) -> list[R]:
    return concurrently(*(partial(call, item) for item in items))
