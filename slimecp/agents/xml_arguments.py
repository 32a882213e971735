"""Holds the arguments of an XML tool call, which are all written as text, to the types of the tool's schema.

SGLang reads the text "null" as None and "maybe" as false, rounds long numbers, and does not follow `$ref`.
"""

import json
import re
from typing import Any

_PARAMETER = re.compile(r"<parameter=([^>\n]+)>((?:(?!<parameter=).)*?)</parameter>", re.DOTALL)
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}  # Qwen3.5's template writes these
_UNREADABLE = object()


def written_arguments(call: str) -> dict[str, str]:
    """One newline on each side of a value is markup."""
    return {key: value.removeprefix("\n").removesuffix("\n") for key, value in _PARAMETER.findall(call)}


def typed_arguments(parsed: dict[str, Any], call: str, schema: Any) -> dict[str, Any]:
    """`parsed` is SGLang's reading of `call`. A value of no allowed type stays text, for the agent to object to."""
    properties = {key: each for part in _alternatives(schema, schema) for key, each in _properties(part).items()}
    typed = dict(parsed)
    for key, text in written_arguments(call).items():
        if key in parsed and (types := _allowed_types(properties.get(key), schema)):
            typed[key] = _typed(parsed[key], text, types)
    return typed


def _typed(parsed: Any, text: str, types: set[type]) -> Any:
    if str in types:
        return parsed if type(parsed) in types else text
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        is_guess = isinstance(parsed, bool) and text.lower() not in ("true", "false")
        value = _UNREADABLE if is_guess or isinstance(parsed, float) else parsed
    if type(value) is float and float not in types and value.is_integer():
        value = int(value)
    return value if value is None or type(value) in types else text  # models write null for what they leave out


def _allowed_types(schema: Any, root: Any) -> set[type]:
    types: set[type] = set()
    for part in _alternatives(schema, root):
        names = part.get("type", "object" if "properties" in part else "array" if "items" in part else [])
        for name in names if isinstance(names, list) else [names]:
            types.update(_JSON_TYPES.get(str(name), ()))
        choices = [part["const"]] if "const" in part else part.get("enum")
        types.update(map(type, choices if isinstance(choices, list) else ()))
    return types


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or combines."""
    found: dict[int, dict[str, Any]] = {}
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict) or id(part) in found:
            continue
        found[id(part)] = part
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += branches if isinstance(branches := part.get(keyword), list) else []
        if str(reference := part.get("$ref")).startswith("#"):
            target = root
            for key in str(reference).split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            waiting.append(target)
    return list(found.values())
