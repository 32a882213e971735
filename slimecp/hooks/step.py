"""One call of a user's function on behalf of a sample."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slimecp.hooks.stacks import describe_exception
from slimecp.sample import Sample, SampleError


@dataclass(frozen=True)
class Step:
    """A function with its arguments bound. It may be plain or asynchronous."""

    culprit: str  # the flag and the path, for messages
    call: Callable[[], Any]
    may_take_long: bool = False  # it waits only for the engines, which have their own watchdog

    async def run(self, sample: Sample) -> Any:
        """A failure is charged to `sample`."""
        try:
            result = self.call()
            return await result if inspect.isawaitable(result) else result
        except (SampleError, asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # SystemExit would end the event loop
            raise SampleError(self.culprit, sample, describe_exception(error)) from error
