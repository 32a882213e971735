"""What the engines did for one episode, noted by `http.post` whichever generator sends the requests."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from slimecp.generation.window import request_input
from slimecp.sample import as_list


@dataclass
class Ledger:
    url: str | None  # of the router's /generate
    turns: int = 0
    tokens: int = 0
    unanswered: list[list[Any]] = field(default_factory=list)  # inputs that failed or were aborted, and not sent again

    def note_failure(self, payload: Mapping[str, Any]) -> None:
        self.unanswered.append(_input_of(payload))

    def note_reply(self, payload: Mapping[str, Any], reply: Any) -> None:
        was_aborted = False
        for each in reply if isinstance(reply, list) else [reply]:
            meta_info = (each.get("meta_info") if isinstance(each, Mapping) else None) or {}
            is_abort = (meta_info.get("finish_reason") or {}).get("type") == "abort"
            tokens = meta_info.get("completion_tokens") or len(meta_info.get("output_token_logprobs") or ())
            self.tokens += tokens
            self.turns += bool(tokens) and not is_abort  # the request that goes on from there is the same turn
            was_aborted |= is_abort
        if was_aborted and not payload.get("rid"):  # whoever names a request may abort it on purpose
            self.note_failure(payload)
        elif self.unanswered:
            sent = _input_of(payload)
            self.unanswered = [earlier for earlier in self.unanswered if sent[: len(earlier)] != earlier]


_current: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def keeping_ledger(url: str | None) -> Iterator[Ledger]:
    """Of the requests of this task, and of those that it starts."""
    ledger = Ledger(url)
    token = _current.set(ledger)
    try:
        yield ledger
    finally:
        _current.reset(token)


def ledger_for(url: str, payload: Any) -> Ledger | None:
    ledger = _current.get()
    return ledger if ledger and ledger.url == url and isinstance(payload, Mapping) else None


def _input_of(payload: Mapping[str, Any]) -> list[Any]:
    """A copy, since a sample's tokens grow in place."""
    content = request_input(payload)
    return [] if content is None else list(as_list(content))
