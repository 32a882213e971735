"""OpenAI's Chat Completions API."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from slimecp.agents.adapters.base import BaseAdapter
from slimecp.agents.adapters.protocol import (
    Call,
    Completion,
    assistant_message,
    bearer_token,
    event,
    flatten_content,
    function_schema,
)
from slimecp.agents.parsing import ParsedModelOutput, parse_arguments
from slimecp.agents.trajectory import Message

_LENGTH_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


class OpenAIAdapter(BaseAdapter):
    """As in slime, a reply has either text or its first tool call: some agents drop the rest from their history."""

    route = "/v1/chat/completions"

    def session_id(self, request: web.Request, body: dict[str, Any]) -> str | None:
        return bearer_token(request) or (body.get("metadata") or {}).get("session_id") or body.get("user")

    def translate(self, body: dict[str, Any]) -> Call:
        if (body.get("n") or 1) != 1:
            raise ValueError("n must be 1; make a call for each choice")
        functions = (tool.get("function", tool) for tool in body.get("tools") or ())
        tools = [function_schema(each, each.get("parameters")) for each in functions if each.get("name")]
        limit = next((body[key] for key in _LENGTH_KEYS if body.get(key) is not None), None)
        return Call([_translated(message) for message in body["messages"]], tools or None, limit, body.get("stop"))

    def history(self, call: Call) -> list[Message]:
        """Some clients send reasoning back and some do not."""
        return [{key: value for key, value in each.items() if key != "reasoning_content"} for each in call.messages]

    def recorded_message(self, output: ParsedModelOutput) -> Message:
        return assistant_message("" if output.tool_uses else output.text, output.tool_uses[:1])

    def reply(self, completion: Completion) -> dict[str, Any]:
        output, turn = completion.output, completion.turn
        message: dict[str, Any] = {"role": "assistant", "content": output.text or None}
        finish_reason = "length" if turn.finish_reason == "length" else "stop"
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        for use in output.tool_uses[:1]:
            function = {"name": use["name"], "arguments": json.dumps(use["input"], ensure_ascii=False)}
            call = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
            message, finish_reason = message | {"content": None, "tool_calls": [call]}, "tool_calls"
        counts = {"prompt_tokens": len(turn.prompt_ids), "completion_tokens": len(turn.output_ids)}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": completion.model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
            "usage": counts | {"total_tokens": sum(counts.values())},
        }

    def events(self, reply: dict[str, Any]) -> Iterator[str]:
        (choice,) = reply["choices"]
        message = choice["message"]
        head = {key: reply[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        deltas = [{key: message[key]} for key in ("role", "reasoning_content", "content") if message.get(key)]
        deltas += [{"tool_calls": [{"index": 0, **call}]} for call in message.get("tool_calls", ())]
        for delta in deltas:
            yield event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
        yield event(head | {"choices": [last], "usage": reply["usage"]})
        yield "data: [DONE]\n\n"


def _translated(message: dict[str, Any]) -> Message:
    role, text = message["role"], flatten_content(message.get("content"))
    if role != "assistant":
        return {"role": {"developer": "system", "function": "tool"}.get(role, role), "content": text}
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    uses = [{"name": each["name"], "input": parse_arguments(each.get("arguments"))} for each in functions]
    return assistant_message(text, uses, message.get("reasoning_content") or "")
