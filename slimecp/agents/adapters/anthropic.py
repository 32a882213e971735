"""Anthropic's Messages API."""

import json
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

type _Block = dict[str, Any]


class AnthropicAdapter(BaseAdapter):
    route = "/v1/messages"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.app.router.add_post(f"{self.route}/count_tokens", _count_tokens)

    def session_id(self, request: web.Request, body: dict[str, Any]) -> str | None:
        return bearer_token(request) or request.headers.get("X-Api-Key", "").strip()

    def translate(self, body: dict[str, Any]) -> Call:
        messages = [{"role": "system", "content": text} for text in [flatten_content(body.get("system"))] if text]
        for role, blocks in _with_reminders(body["messages"], has_system=bool(messages)):
            messages += (
                [_from_assistant(blocks)] if role == "assistant" else [_from_block(role, each) for each in blocks]
            )
        tools = [
            function_schema(tool, tool.get("input_schema")) for tool in body.get("tools") or () if tool.get("name")
        ]
        return Call(messages, tools or None, body.get("max_tokens"), body.get("stop_sequences"))

    def recorded_message(self, output: ParsedModelOutput) -> Message:
        return assistant_message(output.text, output.tool_uses, output.reasoning)

    def reply(self, completion: Completion) -> dict[str, Any]:
        output, turn = completion.output, completion.turn
        blocks: list[_Block] = []
        if output.reasoning:
            blocks.append({"type": "thinking", "thinking": output.reasoning, "signature": ""})
        if output.text or not (blocks or output.tool_uses):
            blocks.append({"type": "text", "text": output.text})
        blocks += [{"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", **use} for use in output.tool_uses]
        ending = "max_tokens" if turn.finish_reason == "length" else "end_turn"
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": completion.model,
            "content": blocks,
            "stop_reason": "tool_use" if output.tool_uses else ending,
            "stop_sequence": None,
            "usage": {"input_tokens": len(turn.prompt_ids), "output_tokens": len(turn.output_ids)},
        }

    def events(self, reply: dict[str, Any]) -> Iterator[str]:
        def named(name: str, **fields: Any) -> str:
            return event({"type": name, **fields}, name)

        usage = reply["usage"]
        yield named(
            "message_start", message=reply | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 0}}
        )
        for index, block in enumerate(reply["content"]):
            kind = block["type"]
            empty: dict[str, Any]
            if kind == "tool_use":
                empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            else:
                empty, delta = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
            yield named("content_block_start", index=index, content_block=block | empty)
            yield named("content_block_delta", index=index, delta=delta)
            yield named("content_block_stop", index=index)
        yield named("message_delta", delta={"stop_reason": reply["stop_reason"], "stop_sequence": None}, usage=usage)
        yield named("message_stop")


def _with_reminders(messages: list[dict[str, Any]], has_system: bool) -> list[tuple[str, list[_Block]]]:
    """Templates take a system message only at the start, so a later one joins a user's message."""
    turns: list[tuple[str, list[_Block]]] = []
    waiting: list[_Block] = []
    for message in messages:
        role, content = message["role"], message.get("content")
        blocks = list(content) if isinstance(content, list) else [{"type": "text", "text": content or ""}]
        if role == "system" and not (turns or has_system):
            turns.append((role, [{"type": "text", "text": flatten_content(blocks)}]))
        elif role == "system":
            text = f"<system-reminder>\n{flatten_content(blocks)}\n</system-reminder>"
            previous = next((earlier for speaker, earlier in reversed(turns) if speaker == "user"), waiting)
            previous.append({"type": "text", "text": text})
        elif role == "user":
            turns.append((role, waiting + blocks))
            waiting = []
        else:
            turns.append((role, blocks))
    return [*turns, ("user", waiting)]


def _from_block(role: str, block: _Block) -> Message:
    return {"role": "tool" if block.get("type") == "tool_result" else role, "content": flatten_content(block)}


def _from_assistant(blocks: list[_Block]) -> Message:
    text, reasoning = ("".join(each[kind] for each in blocks if each["type"] == kind) for kind in ("text", "thinking"))
    uses = [each for each in blocks if each["type"] == "tool_use"]
    return assistant_message(
        text, [{"name": use["name"], "input": parse_arguments(use.get("input"))} for use in uses], reasoning
    )


async def _count_tokens(request: web.Request) -> web.Response:
    """Always 0, as in slime: agents use it only to decide when to compact their history."""
    return web.json_response({"input_tokens": 0})
