"""JSON over HTTP for thousands of concurrent requests. Proxy variables are ignored.

aiohttp finds a free connection in constant time, where httpx scans its whole pool for each request.
"""

import asyncio
import contextlib
import functools
import json
import logging
import random
import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import orjson

from slimecp.config.redaction import redacted
from slimecp.config.sections.resources import EngineConfig
from slimecp.errors import JobError
from slimecp.generation import image_requests
from slimecp.generation.ledger import ledger_for
from slimecp.generation.stock_router import dropped_fields
from slimecp.generation.window import Window, no_room_reply
from slimecp.images.format import Marks
from slimecp.routed_experts import RoutingShape
from slimecp.system.network import host_and_port

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
_LONGEST_BACKOFF = 30  # in units of that
_PERMANENT_STATUSES = (400, 401, 403, 405, 413, 422)  # the same request would be refused again
_JSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_SECONDS_BETWEEN_WARNINGS = 30
KEPT_ADDRESS = (
    "Under --eval-num-gpus, evaluation has a router of its own: a plugin must take the address from the `args` of "
    "each call, or keep one for each GenerateState(args)"
)


class RequestError(JobError):
    """A request was refused, or failed on every attempt."""


class RequestRefused(RequestError):
    """The fault is the request's, and not the server's."""


class EvaluationRouter(Protocol):
    url: str  # of its /generate
    window: Window | None
    is_running: bool


@dataclass(frozen=True)
class RequestPolicy:
    """Process-wide, because plugins call `post` with nothing but an address. A job sets it as its engines connect."""

    deadline_seconds: float  # of one attempt
    generate_url: str | None  # of the job's router. The next two hold for requests to it
    window: Window | None
    through_stock_router: bool
    routing: RoutingShape | None  # under --use-rollout-routing-replay
    engines_recovering: Callable[[], bool]  # failures meanwhile use up no attempts
    key_for: Callable[[str], str | None]  # by address; only the job's own servers have one
    note_reply: Callable[[Any], None]  # of the job's router
    image_marks: Marks | None = None  # of a model with a vision tower
    evaluation: EvaluationRouter | None = None  # under --eval-num-gpus


WITHOUT_ENGINES = RequestPolicy(
    deadline_seconds=EngineConfig().sglang_router_request_timeout_secs,
    generate_url=None,
    window=None,
    through_stock_router=False,
    routing=None,
    engines_recovering=lambda: False,
    key_for=lambda url: None,
    note_reply=lambda reply: None,
)
policy = WITHOUT_ENGINES
_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, asyncio.Task[None]]] = {}


def router_url(host: str, port: int, route: str = "/generate") -> str:
    return f"http://{host_and_port(host.strip('[]'), port)}{route}"


async def post(url: str, payload: Any, max_retries: int = 60, headers: Mapping[str, str] | None = None) -> Any:
    """The parsed JSON reply, or its text if it is not JSON. A request to the engines is kept within their window."""
    if (payload := fitted(url, given := payload or {})) is None:
        return no_room_reply()
    try:
        reply = await with_retries(url, payload, max_retries, policy.deadline_seconds, headers)
    except RequestError as error:
        if payload is not given and image_requests.ends_episode(payload, str(error)):
            return no_room_reply()
        if (ledger := ledger_for(url, payload)) and not isinstance(error, RequestRefused):
            ledger.note_failure(payload)
        raise
    image_requests.check_expansion(given, payload, reply)
    note_reply(url, payload, reply)
    return reply


def note_reply(url: str, payload: Any, reply: Any) -> None:
    if ledger := ledger_for(url, payload):
        ledger.note_reply(payload, reply)
    if url == policy.generate_url:
        policy.note_reply(reply)


def with_key(url: str, headers: Mapping[str, str] | None) -> dict[str, str]:
    return {**({"Authorization": f"Bearer {key}"} if (key := policy.key_for(url)) else {}), **(headers or {})}


async def get(url: str) -> Any:
    return await with_retries(url, None, 1, policy.deadline_seconds)


def fitted(url: str, payload: Any) -> Any | None:
    """The request as the job's engines can take it, or None if they have no room for a reply."""
    if payload and (evaluation := policy.evaluation) and url == evaluation.url:
        if not evaluation.is_running:  # training would go on with old weights
            raise RequestRefused(f"a request went to the engines that evaluate, outside an evaluation. {KEPT_ADDRESS}")
        return _for_engines(payload, evaluation.window)
    if url != policy.generate_url or not payload:
        return payload
    if policy.through_stock_router and isinstance(payload, dict) and (dropped := dropped_fields(payload)):
        raise RequestError(
            f"sglang-router would drop {', '.join(dropped)} from a request. The job's own router passes every field: "
            "leave out --sglang-router-ip and the --router-* flags"
        )
    return _for_engines(payload, policy.window)


def _for_engines(payload: Any, window: Window | None) -> Any | None:
    """The window comes first, since it counts an image's tokens while they are still expanded."""
    try:
        return image_requests.sendable(window.fit(payload) if window else payload, policy.image_marks)
    except ValueError as error:
        raise RequestRefused(f"a request to the engines was not sent: {error}") from None


async def with_retries(
    url: str,
    payload: Any,
    most: int,
    deadline_seconds: float,
    headers: Mapping[str, str] | None = None,
    service: str | None = None,
) -> Any:
    """`service` names a server of the user's. It may be overloaded, and may say so with any status, so each is
    retried, after ever longer pauses."""
    attempts, final_statuses = 0, () if service else _PERMANENT_STATUSES
    while True:
        try:
            return await request(url, payload, deadline_seconds, headers)
        except (aiohttp.ClientError, TimeoutError) as error:
            attempts += bool(service) or not policy.engines_recovering()
            refused = isinstance(error, aiohttp.InvalidURL) or getattr(error, "status", None) in final_statuses
            if refused or attempts >= most:
                kind, tries = (RequestRefused, "was refused") if refused else (RequestError, f"failed {attempts} times")
                subject = service or f"a request to {_without_credentials(url)}"
                raise kind(f"{subject} {tries}: {describe_failure(error)}") from None
            _retries_of(service or _without_credentials(url)).note(error, attempts, most)
        # The random part keeps a whole batch from coming back at one moment.
        pauses = min(2 ** (attempts - 1), _LONGEST_BACKOFF) + random.random() if service else 1
        await asyncio.sleep(pauses * RETRY_SECONDS)


async def request(url: str, payload: Any, deadline_seconds: float, headers: Mapping[str, str] | None = None) -> Any:
    """One attempt: a POST, or a GET if `payload` is None. Raises aiohttp.ClientError or TimeoutError."""
    async with _session().request(
        "GET" if payload is None else "POST",
        url,
        data=None if payload is None else _encoded(payload),
        headers={"Content-Type": "application/json", **with_key(url, headers)},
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
    if isinstance(error, TimeoutError):
        return "no reply before the deadline"
    return redacted(f"{type(error).__name__}: {error}")  # it may quote the address


def _encoded(payload: Any) -> bytes:
    if isinstance(payload, dict) and isinstance(payload.get("input_ids"), np.ndarray):  # orjson reads it directly
        return orjson.dumps(payload, default=_plain, option=_JSON_OPTIONS)
    return json.dumps(payload, separators=(",", ":"), default=_plain).encode()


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
