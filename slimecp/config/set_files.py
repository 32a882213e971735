"""The YAML form of data sets, for training and evaluation alike: `defaults` and `datasets`."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from slimecp.config.flags import absolute_path, convert_value, without_none
from slimecp.config.interpolation import resolve_interpolations
from slimecp.config.job import FLAGS
from slimecp.config.yaml_files import read_mapping
from slimecp.errors import UsageError


def file_entries(path: str, flag: str, root_key: str) -> list[dict[str, Any]]:
    where = f"{flag} {path}"
    content = resolve_interpolations(read_mapping(path, flag), where)
    root = _mapping(content.get(root_key, content), root_key, where)
    if unknown := [key for key in root if key not in ("defaults", "datasets")]:
        raise UsageError(f"{where}: unknown key {unknown[0]!r}; expected `defaults` and `datasets`")
    defaults = _mapping(root.get("defaults"), "defaults", where)
    datasets = root.get("datasets")
    if isinstance(datasets, dict):
        datasets = [{"name": name} | _mapping(entry, str(name), where) for name, entry in datasets.items()]
    if not datasets or not isinstance(datasets, list):
        raise UsageError(f"{where} needs `datasets`: a list of sets with names, or a map by name")
    return [defaults | _mapping(entry, "each dataset", where) for entry in datasets]


def _mapping(value: Any, what: str, where: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise UsageError(f"{where}: {what} must hold `key: value` lines")
    return {key: item for key, item in (value or {}).items() if item is not None}


def checked_entry(entry: dict[str, Any], record: Any, flag_of_key: Mapping[str, str], where: str) -> dict[str, Any]:
    """The arguments for `record`. A key that stands for a flag is checked as that flag is."""
    kinds = {item.name: item.type for item in fields(record)}
    if "name" not in entry:
        raise UsageError(f"{where}: a dataset has no `name`")
    where = f"{where}: dataset {entry['name']!r}"
    if "path" not in entry:
        raise UsageError(f"{where} has no `path`")
    checked = {}
    for key, raw in entry.items():
        if key not in kinds:
            close = difflib.get_close_matches(str(key), kinds, n=1)
            raise UsageError(f"{where} has the unknown key {key!r}" + (f"; did you mean {close[0]}?" if close else ""))
        try:
            if key in flag_of_key:
                checked[key] = FLAGS[flag_of_key[key]].convert(raw)
            else:
                value = convert_value(without_none(kinds[key]), raw)
                checked[key] = absolute_path(value) if key == "path" else value
        except ValueError as error:
            raise UsageError(f"{where}: {key} {error}") from None
    return checked


def refuse_repeated_names(names: Sequence[str], where: str) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{where} names the set {repeated[0]!r} twice")
