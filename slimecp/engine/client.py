"""HTTP calls to SGLang servers and their router. Every call has a deadline, and none goes through a proxy."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import httpx

from slimecp.errors import JobError

_CONNECT_SECONDS = 10
_RETRY_SECONDS = 0.05
# SGLang guards routes that begin so with its ordinary key, and its control routes with its admin key.
_ORDINARY_ROUTES = (
    *("/generate", "/v1/", "/server_info", "/model_info", "/get_server_info", "/get_model_info", "/get_load"),
    *("/encode", "/classify", "/tokenize", "/detokenize", "/open_session", "/close_session", "/parse_", "/separate_"),
)


class EngineDown(JobError):
    """A server is gone or stuck, as opposed to refusing a request. A restart may cure it."""


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str
    timeout: float  # seconds
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)

    def within(self, seconds: float) -> Self:
        return replace(self, timeout=min(seconds, self.timeout))

    def key_for(self, route: str) -> str | None:
        return self.api_key if route.startswith(_ORDINARY_ROUTES) else self.admin_key or self.api_key

    def request(self, method: str, route: str, body: Any = None) -> httpx.Response:
        key = self.key_for(route)
        try:
            return _connections().request(
                method,
                self.url + route,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                timeout=httpx.Timeout(self.timeout, connect=min(self.timeout, _CONNECT_SECONDS)),
            )
        except httpx.TimeoutException:
            raise EngineDown(f"{self} did not answer {route} within {self.timeout:g} s") from None
        except httpx.TransportError as error:
            raise EngineDown(f"{self} could not be reached for {route}: {error}") from None

    def call(self, method: str, route: str, body: Any = None) -> Any:
        """Returns the JSON reply of a request that must succeed."""
        response = self.request(method, route, body)
        if not response.is_success:
            kind = EngineDown if response.is_server_error else JobError
            raise kind(f"{self} answered {route} with status {response.status_code}: {response.text[:2000]}")
        return response.json() if response.content else None

    def __str__(self) -> str:
        return f"{self.name} ({self.url})"


class EngineClient(Endpoint):
    """The control routes of one SGLang server."""

    def post(self, route: str, **fields: Any) -> Any:
        return self.call("POST", route, fields)

    def is_ready(self) -> bool:
        try:
            return self.within(5).request("GET", "/ready").is_success
        except EngineDown:
            return False

    def settings(self) -> dict[str, Any]:
        """The reply comes from the scheduler, so it also shows that the whole engine responds."""
        return dict(self.call("GET", "/server_info"))

    def is_generating(self) -> bool:
        """An idle engine is asked for a token, which has to pass the detokenizer too. SGLang waits 20 s for it."""
        return self.request("GET", "/health_generate").status_code != 503

    def window(self) -> int | None:
        """The most tokens of a request, by the context length and the cache, less those kept for draft tokens."""
        settings = self.settings()
        topk, steps, drafts = (
            settings.get(f"speculative_{name}") or 0 for name in ("eagle_topk", "num_steps", "num_draft_tokens")
        )
        longest = settings.get("max_req_input_len")
        return longest - max(topk * steps, drafts) if longest else None

    def drain(self) -> None:
        """Aborts every request, waits until the engine is idle, and empties its prefix cache."""
        # The engine flushes as soon as it is idle. Requests that were still on their way need another abort.
        self._flush("?timeout=0.5", prepare=lambda _: self.post("/abort_request", abort_all=True))

    def retract(self) -> None:
        """Pauses, puts running requests back in the queue with their tokens, and empties every cache."""

        def pause(attempt: int) -> None:
            if attempt:  # a request whose grammar is being compiled holds up the flush, and moves on only unpaused
                self.post("/continue_generation")
                time.sleep(_RETRY_SECONDS)
            self.post("/pause_generation", mode="retract")

        self._flush("", pause)

    def flush(self) -> None:
        """Empties the caches of a paused engine, and leaves its queue alone."""
        self._flush("", prepare=lambda _: None)

    def _flush(self, query: str, prepare: Callable[[int], object]) -> None:
        deadline = time.monotonic() + self.timeout
        for attempt in itertools.count():
            prepare(attempt)
            response = self.request("POST", f"/flush_cache{query}")
            if response.is_success:
                return
            if time.monotonic() > deadline:
                raise EngineDown(f"{self} did not flush its cache within {self.timeout:g} s: {response.text[:2000]}")
            time.sleep(_RETRY_SECONDS)


@functools.cache
def _connections() -> httpx.Client:
    # Without keep-alive, a connection that the server has just closed cannot be mistaken for a dead server.
    return httpx.Client(trust_env=False, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))
