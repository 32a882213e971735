"""Results that a forward pass hands to its own recomputation, so that they are neither computed nor exchanged twice.

An autograd function wraps its forward work in `remembered`. It still runs in the replay, and saves for backward what
it always saves. Nothing may write to a remembered result.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor


class Tape:
    """For one layer and micro-batch. `kept` names the results to hold, and `unread` those that backward never reads."""

    def __init__(self, kept: Collection[str], unread: Collection[str] = ()) -> None:
        self.kept, self.unread = kept, unread
        self.results: defaultdict[str, deque[Any]] = defaultdict(deque)
        self.replaying = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Records the first time, and replays the second."""
        token = _TAPE.set(self)
        try:
            yield
        finally:
            _TAPE.reset(token)
        self.replaying = True


_TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)


def remembered[Result](name: str, compute: Callable[[], Result]) -> Result:
    tape = _TAPE.get()
    if tape is None or name not in tape.kept:
        return compute()
    if tape.replaying:
        return tape.results[name].popleft()
    result = compute()
    tape.results[name].append(result)
    return result


def is_unread(name: str) -> bool:
    """Whether this is a replay that needs only the shape of that result."""
    tape = _TAPE.get()
    return tape is not None and tape.replaying and name in tape.unread


def unread_result(like: Tensor, *shape: int) -> Tensor:
    """Stands for a result whose values nothing reads. It takes no memory and no launch."""
    return like.new_empty_strided(shape, (0,) * len(shape))
