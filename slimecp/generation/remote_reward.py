"""Asks the reward service at --rm-url."""

import asyncio
import itertools
import random
from typing import Any

import aiohttp

from slimecp.errors import UsageError
from slimecp.generation import http
from slimecp.sample import Sample

_DEADLINE_SECONDS = 120.0
_LONGEST_WAIT = 30  # in units of the first


async def remote_reward(url: str | None, sample: Sample, attempts: int = 10) -> Any:
    if not url:
        raise UsageError("remote_rm needs --rm-url")
    payload = {"prompt": sample.prompt, "response": sample.response, "label": sample.label}
    for attempt in itertools.count(1):
        try:
            return await http.request(url, payload, _DEADLINE_SECONDS)
        except (aiohttp.ClientError, TimeoutError) as error:
            if attempt >= attempts:
                raise http.RequestError(f"--rm-url failed {attempt} times: {http.describe_failure(error)}") from None
        # The random part keeps a whole batch from coming back at one moment.
        await asyncio.sleep(http.policy.retry_seconds * (min(2 ** (attempt - 1), _LONGEST_WAIT) + random.random()))
