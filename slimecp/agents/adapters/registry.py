"""An adapter's open sessions, and who may call them. The app has one thread, and the generator another."""

import asyncio
import concurrent.futures
import ipaddress
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from slimecp.agents.adapters.protocol import Refusal
from slimecp.agents.session import Session

_CANCEL_SECONDS = 10.0
_CLOSED_IDS_KEPT = 2**16  # an older one is answered as a key that never was


@dataclass
class OpenSession:
    sid: str
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    max_context_tokens: int = 0
    template_options: Mapping[str, Any] = field(default_factory=dict)
    record: Session = field(default_factory=Session)
    # Each with a future that any thread's event loop can wait for.
    running: dict[asyncio.Task[Any], concurrent.futures.Future[None]] = field(default_factory=dict)


class Registry:
    """Until a session is opened, a call from this machine opens its own: in slime, `open_session` is optional."""

    def __init__(self, max_turns: int | None) -> None:
        self._max_turns = max_turns
        self._sessions: dict[str, OpenSession] = {}
        self._closed = OrderedDict[str, None]()
        self._needs_keys = False
        self._lock = threading.Lock()

    def has_session(self, sid: str) -> bool:
        return self.turn_count(sid) > 0

    def turn_count(self, sid: str) -> int:
        session = self.get(sid)
        return session.record.turn_count if session else 0

    def get(self, sid: str) -> OpenSession | None:
        return self._sessions.get(sid)

    def open(self, session: OpenSession) -> None:
        with self._lock:
            if session.sid in self._sessions:
                raise ValueError(f"the session {session.sid!r} already exists")
            self._closed.pop(session.sid, None)
            self._sessions[session.sid], self._needs_keys = session, True

    def find(self, sid: str, peer: str | None) -> OpenSession:
        with self._lock:
            if sid in self._closed:
                raise Refusal(503, "api_error", "the session is closed")
            if sid not in self._sessions:
                if self._needs_keys or not (peer and ipaddress.ip_address(peer).is_loopback):
                    raise Refusal(401, "authentication_error", "no session was opened with this key", "invalid_api_key")
                self._sessions[sid] = OpenSession(sid)
            return self._sessions[sid]

    @contextmanager
    def turn(self, session: OpenSession) -> Iterator[None]:
        """Counts the current task among the session's running calls."""
        task, ended = asyncio.current_task(), concurrent.futures.Future[None]()
        assert task is not None
        ended.set_running_or_notify_cancel()  # so that a waiter who gives up does not cancel it
        with self._lock:
            if session.sid in self._closed or self.get(session.sid) is not session:  # while its body was read
                raise Refusal(503, "api_error", "the session is closed")
            if self._max_turns is not None and session.record.turn_count + len(session.running) >= self._max_turns:
                raise Refusal(429, "rate_limit_error", f"the session has used its {self._max_turns} turns")
            session.running[task] = ended
        try:
            yield
        finally:
            with self._lock:
                del session.running[task]
            ended.set_result(None)

    async def close(self, sid: str, wait_timeout: float) -> None:
        with self._lock:
            self._closed[sid] = None
            if len(self._closed) > _CLOSED_IDS_KEPT:
                self._closed.popitem(last=False)
            running = dict(self._sessions[sid].running) if sid in self._sessions else {}
        if not running:
            return
        ends = [asyncio.wrap_future(ended) for ended in running.values()]
        await asyncio.wait(ends, timeout=wait_timeout)
        for task, ended in running.items():
            if not ended.done():
                task.get_loop().call_soon_threadsafe(task.cancel)
        await asyncio.wait(ends, timeout=_CANCEL_SECONDS)

    def drop_session(self, sid: str) -> OpenSession | None:
        with self._lock:
            return self._sessions.pop(sid, None)
