"""Renders conversations with a tokenizer's chat template, and notices when the template leaves a message out."""

from collections.abc import Mapping
from typing import Any

from slimecp.data.messages import Messages
from slimecp.data.tokenizer import Tokenizer

type Tools = list[Any] | None


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._kwargs = dict(template_kwargs or {})
        self._complete_shapes: set[tuple[Any, ...]] = set()

    def render(self, messages: Messages, tools: Tools = None, generation_prompt: bool = False) -> str:
        options = {"tools": tools, **self._kwargs, "add_generation_prompt": generation_prompt, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **options)

    def check_nothing_is_dropped(self, messages: Messages, tools: Tools = None) -> None:
        """Templates trim and escape text, so marks are rendered in its place, once for each pattern of roles."""
        shape = (
            bool(tools),
            *((each["role"], bool(each["content"]), len(each.get("tool_calls") or ())) for each in messages),
        )
        if shape in self._complete_shapes:
            return
        marked = [_marked(message, position) for position, message in enumerate(messages)]
        try:
            text = self.render(marked, tools)
        except Exception:  # a template is a program, and may raise anything
            self._blame_a_role(messages)
            raise
        for position, message in enumerate(messages):
            for part, key in (("text", "content"), ("tool calls", "tool_calls")):
                if message.get(key) and _mark(key, position) not in text:
                    raise ValueError(
                        f"it drops the {part} of message {position + 1}, whose role is {message['role']!r}"
                    )
        self._complete_shapes.add(shape)

    def _blame_a_role(self, messages: Messages) -> None:
        for position, message in enumerate(messages):
            if message["role"] not in ("system", "user", "assistant") and message["role"] not in str(
                self._tokenizer.chat_template
            ):
                raise ValueError(f"it does not know the role {message['role']!r} of message {position + 1}")


def _mark(key: str, position: int) -> str:
    return f"mark_{key}_{position}_end"


def _marked(message: dict[str, Any], position: int) -> dict[str, Any]:
    function = {"name": _mark("tool_calls", position), "arguments": {}}
    calls = [call | function | {"function": function} for call in message.get("tool_calls") or ()]
    content = _mark("content", position) if message["content"] else ""
    return message | {"content": content} | ({"tool_calls": calls} if calls else {})
