"""What a vendor's API has to supply: an `Exchange`, which reads one request and words its answer."""

import abc
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from aiohttp import web

from slimecp.agents.history import Message
from slimecp.agents.parsing import ParsedModelOutput, Tools, ToolUse

MODEL = "policy"  # the name that is listed. A request may use any
REMINDER = "<system-reminder>"


@dataclass(frozen=True)
class Call:
    messages: list[Message]  # each has a `role` and a text `content`. The assistant's come from `assistant_message`
    tools: Tools
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    thinking: bool | None = None  # None leaves it to the job
    may_use_tools: bool = True
    sampling: Mapping[str, Any] = field(default_factory=dict)  # from `asked_sampling`
    template_options: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Completion:
    output: ParsedModelOutput
    prompt_tokens: int
    output_tokens: int
    out_of_tokens: bool
    stop_text: str | None  # the one of the request's that ended the reply


class Refusal(Exception):
    """Answered in a shape that both vendors' clients read. They repeat a call on 429 and 5xx unless told not to."""

    def __init__(self, status: int, kind: str, message: str, code: str | None = None, final: bool = True) -> None:
        super().__init__(message)
        self.status, self.final = status, final
        self.body: dict[str, Any] = {"type": "error", "error": {"type": kind, "message": message, "code": code}}

    def response(self) -> web.Response:
        return web.json_response(self.body, status=self.status, headers={"x-should-retry": json.dumps(not self.final)})


class Exchange(abc.ABC):
    """Made for each request. A stream is `opening`, any number of `ping`, and then `events` or `failure`."""

    route: ClassVar[str]

    def __init__(self, body: dict[str, Any]) -> None:
        self.body, self.model = body, str(body.get("model") or MODEL)

    def session_id(self) -> str | None:
        """For a request without a key."""
        return None

    @abc.abstractmethod
    def call(self) -> Call:
        """Whatever it raises is a 400. A reply that comes back must give `assistant_message` of what it held."""

    @abc.abstractmethod
    def reply(self, completion: Completion) -> dict[str, Any]: ...

    @abc.abstractmethod
    def opening(self, prompt_tokens: int) -> str: ...

    @abc.abstractmethod
    def ping(self) -> str: ...

    @abc.abstractmethod
    def events(self, completion: Completion) -> Iterable[str]: ...

    @abc.abstractmethod
    def failure(self, refusal: Refusal) -> str: ...


def flatten_content(c: Any) -> str:
    if isinstance(c, list):
        return "\n".join(filter(None, map(flatten_content, c)))
    if not isinstance(c, dict):
        return "" if c is None else str(c)
    if "image" in str(c.get("type")):
        return "[image omitted]"
    return flatten_content(c.get("content") if c.get("text") is None else c["text"])


def assistant_message(text: str, uses: list[ToolUse], reasoning: str = "") -> Message:
    """Without call ids, which are new in every reply and would keep a history from matching."""
    calls = [{"type": "function", "function": {"name": use["name"], "arguments": use["input"]}} for use in uses]
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": text} | {key: value for key, value in optional.items() if value}


def in_call_order(results: Iterable[dict[str, Any]], key: str, call_ids: Sequence[Any]) -> list[dict[str, Any]]:
    """Agents send results as they finish, but templates show no ids, and the model pairs them with calls by place."""
    places = {call_id: place for place, call_id in enumerate(call_ids)}
    return sorted(results, key=lambda result: places.get(result.get(key), len(call_ids)))


def reminder(text: str) -> str:
    """A system message that comes too late for the template, as a part of another."""
    return f"{REMINDER}\n{text}\n</system-reminder>"


def function_schema(tool: dict[str, Any], parameters: Any) -> dict[str, Any]:
    name, description = tool["name"], tool.get("description") or ""
    if not (isinstance(name, str) and isinstance(description, str)):
        raise ValueError("a tool's name and description must be text")
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def asked_sampling(body: dict[str, Any]) -> dict[str, Any]:
    return {key: body[key] for key in ("temperature", "top_p", "top_k") if body.get(key) is not None}


def api_key(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return (token.strip() if scheme.lower() == "bearer" else "") or request.headers.get("X-Api-Key", "").strip()


def event(data: Any, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"
