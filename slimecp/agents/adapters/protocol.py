"""What the two APIs have in common: the form of a request once translated, and of a finished reply."""

import json
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from slimecp.agents.parsing import ParsedModelOutput, Tools, ToolUse
from slimecp.agents.trajectory import Message, TurnRecord

DEFAULT_SESSION = "default"


@dataclass(frozen=True)
class Call:
    messages: list[Message]  # for the chat template
    tools: Tools
    max_tokens: int | None
    stop: str | list[str] | None


@dataclass(frozen=True)
class Completion:
    model: str
    output: ParsedModelOutput
    turn: TurnRecord


class Refusal(Exception):
    """Answered in a shape that the clients of both APIs read."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.response = web.json_response({"type": "error", "error": {"type": kind, "message": message}}, status=status)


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


def function_schema(tool: dict[str, Any], parameters: Any) -> dict[str, Any]:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": tool["name"], "description": tool.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": function}


def bearer_token(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def event(data: Any, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"
