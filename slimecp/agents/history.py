"""Recognises the calls and replies of a session when an agent sends them back, without keeping their text.

Clients echo a reply by its meaning: they trim text, reorder keys, write 1.0 as 1, and may leave the reasoning out.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

type Message = dict[str, Any]

WRITTEN_CALLS = "written_calls"  # in an echo whose client tidies arguments: each `call_digest`, as the model wrote it


@dataclass(frozen=True)
class History:
    """The messages of one call."""

    digests: list[bytes]  # entry n stands for the first n messages, with the tools and the template's options
    last_reply: int | None  # the position of the assistant's last message

    @classmethod
    def of(cls, messages: Sequence[Message], tools: Any, template_options: Mapping[str, Any]) -> Self:
        digests, last_reply = [_digest(b"", json.dumps([tools, template_options], sort_keys=True, default=str))], None
        for position, message in enumerate(messages):
            if message["role"] == "assistant":
                last_reply = position
                digests.append(reply_digest(digests[-1], message) + reasoning_digest(message))
            else:
                digests.append(_digest(digests[-1], message["role"], message["content"]))
        return cls(digests, last_reply)

    @property
    def digest(self) -> bytes:
        return self.digests[-1]


def reply_digest(call: bytes, reply: Message, written_calls: Sequence[str] | None = None) -> bytes:
    """Of its text and its tool calls, as the answer to the call with that digest."""
    functions = [each["function"] for each in reply.get("tool_calls", ())]
    calls = written_calls or [call_digest(each["name"], each["arguments"]) for each in functions]
    return _digest(call, "assistant", reply["content"].strip(), *calls)


def call_digest(name: str, arguments: Any) -> str:
    """Short enough to be part of a tool call's id."""
    return _digest(b"", json.dumps([name, _with_floats(arguments)], sort_keys=True))[:12].hex()


def reasoning_digest(reply: Message) -> bytes:
    """Empty if there is no reasoning."""
    reasoning = reply.get("reasoning_content", "").strip()
    return _digest(b"", reasoning) if reasoning else b""


def _with_floats(value: Any) -> Any:
    """JavaScript has one kind of number."""
    if isinstance(value, dict):
        return {key: _with_floats(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_floats(each) for each in value]
    return float(value) + 0.0 if type(value) in (int, float) and abs(value) < 1e300 else value


def _digest(before: bytes, *texts: str) -> bytes:
    state = hashlib.sha256(before)
    for text in texts:
        state.update(b"%d:" % len(text))
        state.update(text.encode(errors="surrogatepass"))
    return state.digest()
