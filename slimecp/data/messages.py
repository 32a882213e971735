"""Brings a conversation, in any of the forms that data sets and API logs use, into the one that templates expect."""

import re
from collections.abc import Callable
from typing import Any

from slimecp.data.files.literals import parse_structure

type Messages = list[dict[str, Any]]
type MarkImage = Callable[[dict[str, Any]], str]  # takes a message's part, and gives the text for its place

_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:(role|content|from)|\w+)["']\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = {
    "image": "images are not supported without --multimodal-keys",
    "video": "video is not supported",
    "audio": "audio is not supported",
}
# How OpenAI and ShareGPT, ms-swift, and Axolotl mark a turn that is not to be trained on.
_TRAINING_MARKS = ("weight", "loss", "loss_scale", "train", "training")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def messages_in_text(text: str, name: str, may_be_cut: bool = False) -> list[Any] | None:
    """None if the text is a prompt itself, as one that begins with some JSON and asks about it is."""
    start = _AS_TEXT.match(text)
    if start is None or not (may_be_cut or text.rstrip().endswith("]")):
        return None
    try:
        value = parse_structure(text)
    except ValueError as error:
        if start[1]:
            raise ValueError(f"{name} looks like a list of messages, but is {error}") from None
        return None
    keys = value[0].keys()
    return value if keys >= {"role", "content"} or keys >= {"from", "value"} or keys >= {"role", "tool_calls"} else None


def clean_messages(messages: list[Any], name: str = "messages", mark_image: MarkImage | None = None) -> Messages:
    """Raises ValueError, naming the message."""
    return [_message(message, f"{name}[{position}]", mark_image) for position, message in enumerate(messages)]


def clean_tools(tools: list[Any], name: str) -> list[Any]:
    """Parquet cannot keep schemas of different shapes, so data sets store each tool, or its parameters, as text."""
    cleaned = []
    for tool in (_parsed(tool, "{", name) for tool in tools):
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
            tool = tool | {"function": clean_tools([tool["function"]], name)[0]}
        elif isinstance(tool, dict) and "parameters" in tool:
            tool = tool | {"parameters": _parsed(tool["parameters"], "{", name)}
        cleaned.append(tool)
    return cleaned


def checked_text(text: str, name: str) -> str:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise ValueError(f"{name} holds {half[0]!a}, half of a surrogate pair, which no tokenizer accepts")
    return text


def reasoning_of(message: dict[str, Any]) -> str:
    thought, closed, _ = message["content"].partition("</think>")
    return str(message.get("reasoning_content") or (thought.rpartition("<think>")[2] if closed else "")).strip()


def _message(message: Any, name: str, mark_image: MarkImage | None) -> dict[str, Any]:
    message = _parsed(message, "{", name)
    if not isinstance(message, dict):
        raise ValueError(f"{name} must be a message with 'role' and 'content', not {message!r:.60}")
    # Templates test for the presence of a field, and API logs hold the unused ones as nulls.
    cleaned = {key: value for key, value in message.items() if value is not None}
    if "role" not in cleaned and isinstance(cleaned.get("from"), str):
        cleaned = _from_sharegpt(cleaned, name)
    if call := cleaned.pop("function_call", None):
        cleaned.setdefault("tool_calls", [{"type": "function", "function": _parsed(call, "{", name)}])
    if isinstance(cleaned.get("reasoning"), str):
        cleaned.setdefault("reasoning_content", cleaned["reasoning"])
    if any(_is_off(cleaned.get(key)) for key in _TRAINING_MARKS):
        cleaned.setdefault("step_loss_mask", 0)
    if cleaned.get("tool_calls"):
        cleaned["tool_calls"] = _tool_calls(cleaned["tool_calls"], name)
        cleaned.setdefault("content", "")
    if not isinstance(cleaned.get("role"), str) or not isinstance(cleaned.get("content"), str | list):
        raise ValueError(f"{name} needs text under 'role' and 'content'; it is {message!r:.120}")
    return cleaned | {"content": checked_text(_joined(cleaned["content"], name, mark_image), name)}


def _is_off(mark: Any) -> bool:
    return str(mark).lower() in ("0", "0.0", "false")


def _from_sharegpt(message: dict[str, Any], name: str) -> dict[str, Any]:
    speaker, value = message.pop("from"), message.pop("value", None)
    role = _SHAREGPT_ROLES.get(speaker.lower(), speaker.lower())
    if speaker != "function_call":
        return {"role": role, "content": value, **message}
    calls = _parsed(value, "[{", name)
    functions = calls if isinstance(calls, list) else [calls]
    return {"role": role, "tool_calls": [{"type": "function", "function": each} for each in functions], **message}


def _joined(content: str | list[Any], name: str, mark_image: MarkImage | None) -> str:
    """Without a separator, as the templates that take parts join them."""
    return content if isinstance(content, str) else "".join(_text_of(part, name, mark_image) for part in content)


def _text_of(part: Any, name: str, mark_image: MarkImage | None) -> str:
    if isinstance(part, str):
        return part
    fields = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
    if fields.get("type", "text") in _TEXT_PARTS and isinstance(fields.get("text"), str):
        return fields["text"]
    kind = str(fields.get("type") or list(fields))
    if "image" in kind and mark_image:
        return mark_image(fields)
    cause = next((why for medium, why in _OTHER_PARTS.items() if medium in kind), f"it is {part!r:.60}")
    raise ValueError(f"{name} has a part that is not text; {cause}")


def _tool_calls(calls: Any, name: str) -> list[dict[str, Any]]:
    calls = _parsed(calls, "[", name)
    calls = [_parsed(call, "{", name) for call in calls] if isinstance(calls, list) else [None]
    functions = [call.get("function") or call if isinstance(call, dict) else None for call in calls]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise ValueError(f"{name} must have a list under 'tool_calls', each with a function's 'name' and 'arguments'")
    return [
        call | {"function": _with_arguments(call["function"])} if call.get("function") else _with_arguments(call)
        for call in calls
    ]


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Text that is no object stays: a log may hold a call that the model got wrong."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            parsed = parse_structure(arguments)
        except ValueError:
            return function
        arguments = parsed if isinstance(parsed, dict) else arguments
    return function | {"arguments": arguments}


def _parsed(value: Any, openings: str, name: str) -> Any:
    if not (isinstance(value, str) and value.lstrip().startswith(tuple(openings))):
        return value
    try:
        return parse_structure(value)
    except ValueError as error:
        raise ValueError(f"{name} holds {error}") from None
