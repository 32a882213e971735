"""OpenAI's Chat Completions API."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from slimecp.agents.adapters.protocol import (
    Call,
    Completion,
    Exchange,
    Refusal,
    asked_sampling,
    assistant_message,
    event,
    flatten_content,
    function_schema,
    in_call_order,
)
from slimecp.agents.history import Message
from slimecp.agents.parsing import ToolUse, parse_arguments

_LENGTH_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


class ChatCompletions(Exchange):
    route = "/v1/chat/completions"

    def __init__(self, body: dict[str, Any]) -> None:
        super().__init__(body)
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.model}

    def session_id(self) -> str | None:
        return (self.body.get("metadata") or {}).get("session_id") or self.body.get("user")

    def call(self) -> Call:
        body = self.body
        if (body.get("n") or 1) != 1:
            raise ValueError("n must be 1; make a call for each choice")
        functions = (tool.get("function", tool) for tool in body.get("tools") or ())
        return Call(
            messages=[_translated(message) for message in _ordered(body["messages"])],
            tools=[function_schema(each, each.get("parameters")) for each in functions if each.get("name")] or None,
            max_tokens=next((body[key] for key in _LENGTH_KEYS if body.get(key) is not None), None),
            stop=body.get("stop"),
            thinking=False if body.get("reasoning_effort") == "none" else None,
            may_use_tools=body.get("tool_choice") != "none",
            sampling=asked_sampling(body),
            template_options=body.get("chat_template_kwargs"),
        )

    def reply(self, completion: Completion) -> dict[str, Any]:
        choice = {"index": 0, "message": _message(completion), **_ending(completion)}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(completion)}

    def opening(self, prompt_tokens: int) -> str:
        return self._chunk({"role": "assistant"})

    def ping(self) -> str:
        return ": ping\n\n"

    def events(self, completion: Completion) -> Iterator[str]:
        message = _message(completion)
        yield from (self._chunk({key: message[key]}) for key in ("reasoning_content", "content") if message.get(key))
        for index, call in enumerate(message.get("tool_calls", ())):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        yield self._chunk({}, _ending(completion), usage=_usage(completion))
        yield "data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> str:
        return event(refusal.body)

    def _chunk(self, delta: dict[str, Any], ending: dict[str, Any] | None = None, **more: Any) -> str:
        choice = {"index": 0, "delta": delta, **(ending or {"finish_reason": None})}
        return event(self._head | {"object": "chat.completion.chunk", "choices": [choice], **more})


def _ordered(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    ordered: list[dict[str, Any]] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        calls = (are_results and ordered and ordered[-1].get("tool_calls")) or ()
        ordered += in_call_order(run, "tool_call_id", [call.get("id") for call in calls])
    return ordered


def _translated(message: dict[str, Any]) -> Message:
    role, text = message["role"], flatten_content(message.get("content"))
    if role != "assistant":
        return {"role": {"developer": "system", "function": "tool"}.get(role, role), "content": text}
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    uses = [{"name": each["name"], "input": parse_arguments(each.get("arguments"))} for each in functions]
    return assistant_message(text, uses, flatten_content(message.get("reasoning_content")))


def _message(completion: Completion) -> dict[str, Any]:
    output = completion.output
    optional = {"reasoning_content": output.reasoning, "tool_calls": [_tool_call(use) for use in output.tool_uses]}
    return {"role": "assistant", "content": output.text or None} | {key: each for key, each in optional.items() if each}


def _tool_call(use: ToolUse) -> dict[str, Any]:
    function = {"name": use["name"], "arguments": json.dumps(use["input"], ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}


def _ending(completion: Completion) -> dict[str, Any]:
    """`matched_stop` is SGLang's name. OpenAI does not say which stop text it was."""
    reason = "tool_calls" if completion.output.tool_uses else "length" if completion.out_of_tokens else "stop"
    return {"finish_reason": reason, "matched_stop": completion.stop_text}


def _usage(completion: Completion) -> dict[str, int]:
    counts = {"prompt_tokens": completion.prompt_tokens, "completion_tokens": completion.output_tokens}
    return counts | {"total_tokens": sum(counts.values())}
