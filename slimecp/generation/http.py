"""JSON over HTTP for thousands of concurrent requests. Proxy variables are ignored.

aiohttp finds a free connection in constant time, where httpx scans its whole pool for each request.
"""

import asyncio
import contextlib
import functools
import json
import logging
import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from slimecp.errors import JobError
from slimecp.generation.stock_router import dropped_fields
from slimecp.generation.window import Window, no_room_reply
from slimecp.routed_experts import RoutingShape

logger = logging.getLogger(__name__)

_PERMANENT_STATUSES = {400, 401, 403, 405, 413, 422}  # the same request would be refused again
_JSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_SECONDS_BETWEEN_WARNINGS = 30


class RequestError(JobError):
    """A request was refused, or failed on every attempt."""


@dataclass
class RequestPolicy:
    """Process-wide, because plugins call `post` with nothing but an address."""

    deadline_seconds: float = 14400.0  # of one attempt
    retry_seconds: float = 1.0
    engines_recovering: Callable[[], bool] = lambda: False  # failures meanwhile use up no attempts
    window: Window | None = None
    stock_router_url: str | None = None  # its /generate, if requests go through sglang-router
    routing: RoutingShape | None = None  # under --use-rollout-routing-replay, for agents' adapters, which get no `args`


policy = RequestPolicy()
_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, asyncio.Task[None]]] = {}


async def post(url: str, payload: Any, max_retries: int = 60, headers: Mapping[str, str] | None = None) -> Any:
    """The parsed JSON reply, or its text if it is not JSON. A request to the engines is kept within their window."""
    if url == policy.stock_router_url and isinstance(payload, dict) and (dropped := dropped_fields(payload)):
        raise RequestError(
            f"sglang-router would drop {', '.join(dropped)} from a request. The job's own router passes every field: "
            "leave out --sglang-router-ip and the --router-* flags"
        )
    if payload and policy.window and url == policy.window.url and (payload := policy.window.fit(payload)) is None:
        return no_room_reply()
    return await _with_retries(url, payload or {}, max_retries, headers)


async def get(url: str) -> Any:
    return await _with_retries(url, None, max_retries=1, headers=None)


async def request(url: str, payload: Any, deadline_seconds: float, headers: Mapping[str, str] | None = None) -> Any:
    """One attempt: a POST, or a GET if `payload` is None. Raises aiohttp.ClientError or TimeoutError."""
    async with _session().request(
        "GET" if payload is None else "POST",
        url,
        data=None if payload is None else json.dumps(payload, separators=(",", ":"), default=_plain).encode(),
        headers={"Content-Type": "application/json", **(headers or {})},
        timeout=aiohttp.ClientTimeout(total=deadline_seconds, sock_connect=60),
    ) as response:
        body = await response.read()
    if not response.ok:
        message = body[:500].decode(errors="replace")
        raise aiohttp.ClientResponseError(response.request_info, (), status=response.status, message=message)
    try:
        return json.loads(body)  # orjson would refuse NaN, and round integers beyond 64 bits
    except ValueError:
        return body.decode(errors="replace")


def describe_failure(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return f"status {error.status}: {error.message}"
    return "no reply before the deadline" if isinstance(error, TimeoutError) else f"{type(error).__name__}: {error}"


async def _with_retries(url: str, payload: Any, max_retries: int, headers: Mapping[str, str] | None) -> Any:
    attempts = 0
    while True:
        try:
            return await request(url, payload, policy.deadline_seconds, headers)
        except (aiohttp.ClientError, TimeoutError) as error:
            attempts += not policy.engines_recovering()
            refused = isinstance(error, aiohttp.InvalidURL) or getattr(error, "status", None) in _PERMANENT_STATUSES
            if refused or attempts >= max_retries:
                tries = "was refused" if refused else f"failed {attempts} times"
                raise RequestError(f"a request to {url} {tries}: {describe_failure(error)}") from None
            _retries_of(_without_credentials(url)).note(error, attempts, max_retries)
        await asyncio.sleep(policy.retry_seconds)


def _plain(value: object) -> Any:
    """What `json` does not know: arrays, numpy's numbers, and in orjson's spelling dataclasses, dates and enums."""
    return value.tolist() if hasattr(value, "tolist") else orjson.loads(orjson.dumps(value, option=_JSON_OPTIONS))


@dataclass
class _Retries:
    """Of one address. When an engine dies thousands of requests fail at once, so only some are logged."""

    address: str
    unlogged: int = 0
    next_warning: float = 0.0

    def note(self, error: Exception, attempts: int, most: int) -> None:
        if time.monotonic() < self.next_warning:
            self.unlogged += 1
            return
        others = f" ({self.unlogged} more retries since the last such line)" if self.unlogged else ""
        cause = describe_failure(error)
        logger.warning(
            "Retrying %s, with %d of %d attempts used, after %s%s", self.address, attempts, most, cause, others
        )
        self.unlogged, self.next_warning = 0, time.monotonic() + _SECONDS_BETWEEN_WARNINGS


_retries_of = functools.lru_cache(maxsize=256)(_Retries)


def _without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _session() -> aiohttp.ClientSession:
    """One per event loop, since a rollout function may run its own."""
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        _allow_many_sockets()
        # Idle connections go before the server's own 5 s keep-alive ends, which would cost a retry.
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4), trust_env=False)
        _sessions[loop] = session, loop.create_task(_close_when_cancelled(session))
    return _sessions[loop][0]


async def _close_when_cancelled(session: aiohttp.ClientSession) -> None:
    """A loop cancels its tasks as it shuts down, which is the only notice that it gives."""
    loop = asyncio.get_running_loop()
    try:
        await loop.create_future()
    finally:
        del _sessions[loop]
        await session.close()


def _allow_many_sockets() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
