"""Resolves the evaluation sets from --eval-prompt-data or --eval-config."""

import difflib
from dataclasses import fields
from typing import Any

from slimecp.config.flags import absolute_path, convert_value, without_none
from slimecp.config.interpolation import resolve_interpolations
from slimecp.config.job import FLAGS, Config
from slimecp.config.sections.generation import EvalDataset
from slimecp.config.yaml_files import read_mapping
from slimecp.errors import UsageError

_KINDS = {item.name: item.type for item in fields(EvalDataset)}
_FLAG_OF_KEY = {
    "input_key": "eval_input_key",
    "label_key": "eval_label_key",
    "tool_key": "eval_tool_key",
    "metadata_key": "metadata_key",
    "apply_chat_template": "apply_chat_template",
    "apply_chat_template_kwargs": "apply_chat_template_kwargs",
    "n_samples_per_eval_prompt": "n_samples_per_eval_prompt",
    "temperature": "eval_temperature",
    "top_p": "eval_top_p",
    "top_k": "eval_top_k",
    "max_response_len": "eval_max_response_len",
    "min_new_tokens": "eval_min_new_tokens",
    "stop": "rollout_stop",
    "stop_token_ids": "rollout_stop_token_ids",
}


def resolve_eval_sets(config: Config) -> tuple[EvalDataset, ...]:
    if path := config.eval.eval_config:
        where = f"--eval-config {path}"
        entries = _file_entries(resolve_interpolations(read_mapping(path, "--eval-config"), where), where)
    else:
        where = "--eval-prompt-data"
        entries = _pair_entries(config.eval.eval_prompt_data or ())
    settings = vars(config.data) | vars(config.rollout) | vars(config.eval)
    from_flags = {key: settings[flag] for key, flag in _FLAG_OF_KEY.items()}
    datasets = tuple(EvalDataset(**from_flags | _checked(entry, where)) for entry in entries)
    names = [dataset.name for dataset in datasets]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{where} names the set {repeated[0]!r} twice")
    return datasets


def _pair_entries(values: tuple[str, ...]) -> list[dict[str, Any]]:
    if len(values) == 1:
        values = ("aime", *values)  # slime's name for a lone path
    if len(values) % 2:
        raise UsageError(f"--eval-prompt-data takes NAME PATH pairs, but got {len(values)} values")
    return [{"name": name, "path": path} for name, path in zip(values[::2], values[1::2], strict=True)]


def _file_entries(content: dict[str, Any], where: str) -> list[dict[str, Any]]:
    root = _mapping(content.get("eval", content), "eval", where)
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


def _checked(entry: dict[str, Any], where: str) -> dict[str, Any]:
    if "name" not in entry:
        raise UsageError(f"{where}: a dataset has no `name`")
    where = f"{where}: dataset {entry['name']!r}"
    if "path" not in entry:
        raise UsageError(f"{where} has no `path`")
    checked = {}
    for key, raw in entry.items():
        if key not in _KINDS:
            close = difflib.get_close_matches(str(key), _KINDS, n=1)
            raise UsageError(f"{where} has the unknown key {key!r}" + (f"; did you mean {close[0]}?" if close else ""))
        try:
            if key in _FLAG_OF_KEY:
                checked[key] = FLAGS[_FLAG_OF_KEY[key]].convert(raw)
            else:
                value = convert_value(without_none(_KINDS[key]), raw)
                checked[key] = absolute_path(value) if key == "path" else value
        except ValueError as error:
            raise UsageError(f"{where}: {key} {error}") from None
    return checked
