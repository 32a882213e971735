"""Reads the user's YAML files, and applies the one behind --custom-config-path."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from slimecp.config.job import FLAGS
from slimecp.config.parser import Arguments
from slimecp.config.passthrough import ROUTER_PREFIX, SERVER_PREFIX
from slimecp.errors import UsageError

MAX_BYTES = 4 * 2**20
MAX_VALUES = 1_000_000  # aliases can expand a few lines into billions of values
MAX_CHARACTERS = 16_000_000
_REPEATED = "the key {!r} is repeated"


class _Loader(yaml.SafeLoader):
    """Also reads `1e-6` and `1.0e6` as numbers, which YAML 1.1 leaves as text.

    OmegaConf's loader does too, but it refuses text such as a shell's `${#name}`, which a plugin's settings may hold.
    """

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML keeps the last of a repeated key, so that a forgotten dash would drop a list's entry."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=_REPEATED.format(key.value), problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Merges of merges multiply a mapping's entries before there are any values to count."""
        super().flatten_mapping(node)
        node.value = list(dict.fromkeys(reversed(node.value)))[::-1]  # the last of each, which is the one that counts


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def read_mapping(path: str, flag_name: str) -> dict[str, Any]:
    """The top-level mapping of a YAML or JSON file. An empty file is an empty mapping."""
    where = f"{flag_name} {path}"
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{where} is larger than {MAX_BYTES >> 20} MiB")
        # JSON may be indented with tabs, which YAML forbids.
        is_json = Path(path).suffix.lower() == ".json"
        content = json.loads(data, object_pairs_hook=_unrepeated) if is_json else yaml.load(data, _Loader)
    except OSError as error:
        raise UsageError(f"{where}: {error.strerror}") from None
    except RecursionError:
        raise UsageError(f"{where} is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{where} cannot be read: {_describe(error)}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise UsageError(f"{where} must hold `key: value` lines, not a {type(content).__name__}")
    if odd := [key for key in content if not isinstance(key, str)]:
        raise UsageError(f"{where}: the key {odd[0]!r} is not text; put it in quotes")
    check_expansion(content, where)
    return content


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(_REPEATED.format(repeated[0]))
    return dict(pairs)


def _describe(error: Exception) -> str:
    # PyYAML's own message quotes the line, which may hold a key.
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem} (line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1})"
    return str(error)


def check_expansion(content: Any, where: str) -> None:
    pending, count, characters = [content], 0, 0
    while pending:
        value = pending.pop()
        if isinstance(value, str) and (characters := characters + len(value)) > MAX_CHARACTERS:
            raise UsageError(f"{where} expands to more than {MAX_CHARACTERS:,} characters")
        if isinstance(value, dict | list | tuple):
            count += len(value)
            if count > MAX_VALUES:
                raise UsageError(f"{where} expands to more than {MAX_VALUES:,} values")
            pending.extend([*value, *value.values()] if isinstance(value, dict) else value)


def apply_custom_config(arguments: Arguments) -> None:
    path = arguments.values.get("custom_config_path")
    if path is None:
        return
    overridden = []
    for key, raw in read_mapping(path, "--custom-config-path").items():
        name = "--" + key.replace("_", "-")
        if key in FLAGS:
            try:
                value = FLAGS[key].convert(raw)
            except ValueError as error:
                arguments.problems.append(f"{path}: {key} {error}")
                continue
            arguments.values[key] = value
            overridden.append(key if FLAGS[key].options.secret else f"{key} = {value}")
        elif name[2:].replace("-", "_") in FLAGS:
            arguments.problems.append(f"{path}: write {key} with underscores to override {name}")
        elif name.startswith(SERVER_PREFIX) or (name.startswith(ROUTER_PREFIX) and name in arguments.passed):
            override_passthrough(arguments.passed, name, raw)
            overridden.append(key)
        else:
            arguments.custom[key] = raw
    arguments.values = {key: value for key, value in arguments.values.items() if value is not None}
    if overridden:
        arguments.notices.append(f"{path} overrides the command line: {', '.join(overridden)}")


def override_passthrough(passed: dict[str, list[str]], name: str, value: Any) -> None:
    if value is None or value is False:
        passed.pop(name, None)
    elif value is True:
        passed[name] = []
    else:
        items = value if isinstance(value, list) else [value]
        passed[name] = [json.dumps(item, default=str) if isinstance(item, dict) else str(item) for item in items]
