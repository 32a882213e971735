"""The --sglang-* and --router-* flags. Only SGLang's own parsers know them, so here they stay text."""

import json
from collections.abc import Container, Sequence
from typing import Any

SERVER_PREFIX = "--sglang-"
ROUTER_PREFIX = "--router-"


def split_passthrough(argv: Sequence[str], own_flags: Container[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Our own tokens, and the values of each passed-through flag. The last of a repeated flag wins."""
    own: list[str] = []
    passed: dict[str, list[str]] = {}
    target = own
    for token in argv:
        name, equals, value = token.partition("=")
        if name.startswith((SERVER_PREFIX, ROUTER_PREFIX)) and name not in own_flags:
            target = passed[name] = [value] if equals else []
            continue
        if token.startswith("--") or token == "-h":
            target = own
        target.append(token)
    return own, passed


def passthrough_tokens(passed: dict[str, list[str]], prefix: str) -> tuple[str, ...]:
    return tuple(token for name, values in passed.items() if name.startswith(prefix) for token in (name, *values))


def passthrough_attributes(tokens: Sequence[str]) -> dict[str, Any]:
    """The flags as plugins read them: `--sglang-dp-size 2` becomes `sglang_dp_size = 2`."""
    attributes = {}
    for name, texts in split_passthrough(tokens, ())[1].items():
        values = [_literal(text) for text in texts] or [True]
        attributes[name[2:].replace("-", "_")] = values[0] if len(values) == 1 else values
    return attributes


def _literal(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, int | float) else text
