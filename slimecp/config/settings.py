"""A job's settings under their flags' names, for people to read. None of them holds a key or a password."""

import json
from collections.abc import Mapping
from typing import Any

from slimecp.config.job import FLAGS, Config
from slimecp.config.redaction import HIDDEN, redacted

_PASSED_ON = ("sglang_", "router_")


def named_settings(config: Config) -> tuple[dict[str, str], dict[str, str]]:
    """Those that were given, and the others."""
    given, others, public = dict[str, str](), dict[str, str](), config.stored()
    for key, value in config.flat().items():
        is_given = key in config.given if key in FLAGS else value is not None and value is not False
        if (name := _flag_name(key)) and (is_given or key in public):
            (given if is_given else others)[name] = _shown(public[key]) if key in public else HIDDEN
    return given, others


def changed_settings(config: Config, before: Mapping[str, Any]) -> list[str]:
    """`before` is an earlier job's `Config.stored`, or empty if that is not known."""
    now, before, changes = config.stored(), redacted(before), []
    for key in dict.fromkeys([*now, *before]) if before else ():
        # A flag that only one of two releases has is no change.
        is_comparable = (key in before and key in now) or key in config.given or key.startswith(_PASSED_ON)
        if (name := _flag_name(key)) and key != "load" and is_comparable and before.get(key) != now.get(key):
            changes.append(f"{name}: {_shown(before.get(key))} -> {_shown(now.get(key))}")
    return changes


def _flag_name(key: str) -> str | None:
    if key in FLAGS:
        is_inverted = FLAGS[key].default is True
        return key if is_inverted else FLAGS[key].name
    return "--" + key.replace("_", "-") if key.startswith(_PASSED_ON) else None


def _shown(value: Any) -> str:
    return "not set" if value is None else value if isinstance(value, str) else json.dumps(value)
