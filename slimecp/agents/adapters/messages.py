"""Anthropic's Messages API."""

import json
import re
import uuid
from collections.abc import Iterator
from typing import Any

from slimecp.agents.adapters.protocol import (
    REMINDER,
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
    reminder,
)
from slimecp.agents.history import WRITTEN_CALLS, Message, call_digest
from slimecp.agents.parsing import ParsedModelOutput, ToolUse, parse_arguments

type _Block = dict[str, Any]

# Claude Code starts the system prompt with a line for Anthropic's servers, which can change with each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_OUR_CALL_ID = re.compile(r"toolu_[0-9a-f]{32}_([0-9a-f]+)")


class Messages(Exchange):
    route = "/v1/messages"

    def call(self) -> Call:
        body = self.body
        system, is_claude_code = _BILLING_LINE.subn("", flatten_content(body.get("system")))
        messages = [{"role": "system", "content": system}] if system else []
        call_ids: list[Any] = []
        for role, blocks in _with_reminders(body["messages"], has_system=bool(messages)):
            if role == "assistant":
                call_ids = [each.get("id") for each in blocks if each["type"] == "tool_use"]
                messages.append(_from_assistant(blocks) | (_as_written(call_ids) if is_claude_code else {}))
            else:
                _add_blocks(messages, role, blocks, call_ids)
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
    return blocks + [{"type": "tool_use", "id": _call_id(use), **use} for use in output.tool_uses]


def _call_id(use: ToolUse) -> str:
    return f"toolu_{uuid.uuid4().hex}_{call_digest(use['name'], use['input'])}"


def _as_written(call_ids: list[Any]) -> Message:
    """Claude Code sends a call back with defaults filled in, lines trimmed and a needless `cd` removed."""
    digests = [ours[1] for each in call_ids if (ours := _OUR_CALL_ID.fullmatch(str(each)))]
    return {WRITTEN_CALLS: digests} if digests and len(digests) == len(call_ids) else {}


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


def _add_blocks(messages: list[Message], role: str, blocks: list[_Block], call_ids: list[Any]) -> None:
    """A reminder joins the tool's result before it. As a user's message, it would make templates drop the reasoning."""
    results = iter(in_call_order(filter(_is_result, blocks), "tool_use_id", call_ids))
    for block in blocks:
        if _is_result(block):
            messages.append({"role": "tool", "content": flatten_content(next(results))})
        elif (text := flatten_content(block)).startswith(REMINDER) and messages and messages[-1]["role"] == "tool":
            messages[-1]["content"] += f"\n\n{text}"
        else:
            messages.append({"role": role, "content": text})


def _is_result(block: _Block) -> bool:
    return block.get("type") == "tool_result"


def _from_assistant(blocks: list[_Block]) -> Message:
    text, reasoning = ("".join(each[kind] for each in blocks if each["type"] == kind) for kind in ("text", "thinking"))
    uses = [each for each in blocks if each["type"] == "tool_use"]
    return assistant_message(
        text, [{"name": use["name"], "input": parse_arguments(use.get("input"))} for use in uses], reasoning
    )
