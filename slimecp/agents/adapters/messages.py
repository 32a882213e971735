"""Anthropic's Messages API."""

import json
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
    reminder,
)
from slimecp.agents.history import Message
from slimecp.agents.parsing import ParsedModelOutput, parse_arguments

type _Block = dict[str, Any]


class Messages(Exchange):
    route = "/v1/messages"

    def call(self) -> Call:
        body = self.body
        messages = [{"role": "system", "content": text} for text in [flatten_content(body.get("system"))] if text]
        for role, blocks in _with_reminders(body["messages"], has_system=bool(messages)):
            messages += (
                [_from_assistant(blocks)] if role == "assistant" else [_from_block(role, each) for each in blocks]
            )
        tools = (tool for tool in body.get("tools") or () if tool.get("name"))
        return Call(
            messages=messages,
            tools=[function_schema(tool, tool.get("input_schema")) for tool in tools] or None,
            max_tokens=body.get("max_tokens"),
            stop=body.get("stop_sequences"),
            thinking=body["thinking"]["type"] != "disabled" if body.get("thinking") else None,
            may_use_tools=(body.get("tool_choice") or {}).get("type") != "none",
            sampling=asked_sampling(body),
            template_options=body.get("chat_template_kwargs"),
        )

    def reply(self, completion: Completion) -> dict[str, Any]:
        return self._message(_blocks(completion.output), _ending(completion), _usage(completion))

    def opening(self, prompt_tokens: int) -> str:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return _named("message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None}, usage))

    def ping(self) -> str:
        return _named("ping")

    def events(self, completion: Completion) -> Iterator[str]:
        for index, block in enumerate(_blocks(completion.output)):
            kind = block["type"]
            empty: dict[str, Any]
            if kind == "tool_use":
                empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            else:
                empty, delta = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
            yield _named("content_block_start", index=index, content_block=block | empty)
            yield _named("content_block_delta", index=index, delta=delta)
            yield _named("content_block_stop", index=index)
        yield _named("message_delta", delta=_ending(completion), usage=_usage(completion))
        yield _named("message_stop")

    def failure(self, refusal: Refusal) -> str:
        return event(refusal.body, "error")

    def _message(self, blocks: list[_Block], ending: dict[str, Any], usage: dict[str, int]) -> dict[str, Any]:
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": blocks, **ending, "usage": usage}


def _named(name: str, **fields: Any) -> str:
    return event({"type": name, **fields}, name)


def _blocks(output: ParsedModelOutput) -> list[_Block]:
    blocks: list[_Block] = []
    if output.reasoning:
        blocks.append({"type": "thinking", "thinking": output.reasoning, "signature": ""})
    if output.text or not output.tool_uses:  # many agents read the text block without looking for one
        blocks.append({"type": "text", "text": output.text})
    return blocks + [{"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", **use} for use in output.tool_uses]


def _ending(completion: Completion) -> dict[str, Any]:
    if completion.output.tool_uses:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    reason = "max_tokens" if completion.out_of_tokens else "stop_sequence" if completion.stop_text else "end_turn"
    return {"stop_reason": reason, "stop_sequence": completion.stop_text}


def _usage(completion: Completion) -> dict[str, int]:
    return {"input_tokens": completion.prompt_tokens, "output_tokens": completion.output_tokens}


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
            text = reminder(flatten_content(blocks))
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
