"""The tools and items of OpenAI's Responses API, as the functions and messages that a chat template takes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from slimecp.agents.adapters.protocol import (
    assistant_message,
    flatten_content,
    function_schema,
    in_call_order,
    reminder,
)
from slimecp.agents.history import Message
from slimecp.agents.parsing import ToolUse, parse_arguments

type Item = dict[str, Any]

_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_AS_JSON = "_json"
_OUR_CALL_ID = re.compile(rf"call_([0-9a-f]{{32}})_\d+({_AS_JSON})?")


class Toolbox:
    """A custom tool takes free text, so the model sees a function with the one parameter `input`."""

    def __init__(self, tools: list[Item]) -> None:
        self.schemas: list[dict[str, Any]] = []
        self._heads: dict[str, Item] = {}  # how a call of each begins
        for tool in tools:
            is_group = tool["type"] == "namespace"
            for each in tool["tools"] if is_group else [tool]:
                self._add(each, {"namespace": tool["name"]} if is_group else {})

    def item(self, use: ToolUse, reply_id: str, position: int) -> Item:
        """The id says which reply made the call, for clients that send each call back beside its result."""
        arguments, call_id = use["input"], f"call_{reply_id}_{position}"
        head, as_json = self._heads[use["name"]], json.dumps(arguments, ensure_ascii=False)
        if head["type"] == "function_call":
            return head | {"call_id": call_id, "arguments": as_json}
        if list(arguments) == ["input"] and isinstance(arguments["input"], str):
            return head | {"call_id": call_id, "input": arguments["input"]}
        return head | {"call_id": call_id + _AS_JSON, "input": as_json}  # for the tool to object to

    def _add(self, tool: Item, group: Item) -> None:
        if tool["type"] not in ("function", "custom"):
            raise ValueError(f"tools of the type {tool['type']!r} are not served; use function or custom tools")
        is_custom, description = tool["type"] == "custom", tool.get("description") or ""
        head = {"type": "custom_tool_call" if is_custom else "function_call", "name": tool["name"], **group}
        if is_custom and (form := tool.get("format") or {}).get("definition"):
            description += f"\n\n`input` follows this {form['syntax']} grammar:\n{form['definition']}"
        name, parameters = _full_name(head), _CUSTOM_PARAMETERS if is_custom else tool.get("parameters")
        if name in self._heads:
            raise ValueError(f"two tools are named {name!r}")
        self.schemas.append(function_schema({"name": name, "description": description}, parameters))
        self._heads[name] = head


@dataclass
class _Reply:
    """The items that one response gave, and the results of its calls."""

    reasoning: str | None = None
    text: str | None = None
    calls: list[Item] = field(default_factory=list)
    results: list[Item] = field(default_factory=list)

    def takes(self, item: Item) -> bool:
        if "call_id" in item and self.results:
            maker = _maker(item)
            return bool(maker and self.calls and maker == _maker(self.calls[0]))
        if item.get("type") == "reasoning":
            return self == _Reply()
        return "call_id" in item or (self.text is None and not self.results)

    def messages(self) -> Iterator[Message]:
        if self.calls or self.text is not None or self.reasoning is not None:
            yield assistant_message(self.text or "", [_use(call) for call in self.calls], self.reasoning or "")
        for result in in_call_order(self.results, "call_id", [call["call_id"] for call in self.calls]):
            yield {"role": "tool", "content": _text(result["output"])}


def messages_of(instructions: Any, items: str | list[Item]) -> list[Message]:
    """Templates take one system message, at the start. A later one joins the message before it."""
    system = [flatten_content(instructions)]
    messages: list[Message] = []
    for message in _in_order([{"role": "user", "content": items}] if isinstance(items, str) else items):
        if message["role"] not in ("system", "developer"):
            messages.append(message)
        elif not messages:
            system.append(message["content"])
        elif messages[-1]["role"] == "assistant":
            messages.append({"role": "user", "content": reminder(message["content"])})
        else:
            messages[-1]["content"] += f"\n\n{reminder(message['content'])}"
    return [{"role": "system", "content": text} for text in ["\n\n".join(filter(None, system))] if text] + messages


def _in_order(items: list[Item]) -> Iterator[Message]:
    reply = _Reply()
    for item in items:
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind in ("function_call_output", "custom_tool_call_output"):
            reply.results.append(item)
            continue
        if kind not in ("message", "reasoning", "function_call", "custom_tool_call"):
            raise ValueError(f"items of the type {kind!r} are not served; send messages, reasoning, calls and outputs")
        is_ours = kind != "message" or item["role"] == "assistant"
        if not (is_ours and reply.takes(item)):
            yield from reply.messages()
            reply = _Reply()
        if not is_ours:
            yield {"role": item["role"], "content": _text(item["content"])}
        elif kind == "message":
            reply.text = _text(item["content"])
        elif kind == "reasoning":
            reply.reasoning = _text(item.get("content"))
        else:
            reply.calls.append(item)
    yield from reply.messages()


def _use(call: Item) -> ToolUse:
    if call["type"] == "function_call":
        return {"name": _full_name(call), "input": parse_arguments(call["arguments"])}
    ours = _OUR_CALL_ID.fullmatch(call["call_id"])
    arguments = parse_arguments(call["input"]) if ours and ours[2] else {"input": call["input"]}
    return {"name": _full_name(call), "input": arguments}


def _maker(call: Item) -> str | None:
    ours = _OUR_CALL_ID.fullmatch(call["call_id"])
    return ours[1] if ours else None


def _full_name(call: Item) -> str:
    return f"{call['namespace']}.{call['name']}" if call.get("namespace") else call["name"]


def _text(content: Any) -> str:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") in ("input_file", "input_audio"):
            raise ValueError(f"content of the type {part['type']!r} is not served; send text")
    return flatten_content(content)
