"""Resolves several training sets, from --prompt-data given more than once or from --prompt-config."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slimecp.config.job import Config
from slimecp.config.sections.distillation import TASK_REWARD, TEACHER_REWARD
from slimecp.config.sections.generation import PromptSet
from slimecp.config.set_files import checked_entry, file_entries, refuse_repeated_names
from slimecp.errors import UsageError

# The flag whose value a set's key replaces.
FLAG_OF_KEY = {
    **{key: key for key in ("input_key", "label_key", "metadata_key", "tool_key", "rm_type", "custom_rm_path")},
    **{key: key for key in ("apply_chat_template", "apply_chat_template_kwargs", "custom_generate_function_path")},
    "multimodal_keys": "multimodal_keys",
    "max_prompt_len": "rollout_max_prompt_len",
    "max_response_len": "rollout_max_response_len",
}
_ENDING = re.compile(r"(\.\w+)(\.gz)?(@\[.*\])?$", re.IGNORECASE)


def with_prompt_sets(config: Config, files: Sequence[str]) -> Config:
    """`files` are the values of --prompt-data. A single one makes no sets."""
    data = config.data
    if data.prompt_config:
        if files:
            raise UsageError("--prompt-config and --prompt-data exclude each other")
        where = f"--prompt-config {data.prompt_config}"
        entries = file_entries(data.prompt_config, "--prompt-config", "train")
    else:
        where, entries = "--prompt-data", _named(files)
    if weights := data.prompt_weights:
        if len(weights) != len(entries):
            raise UsageError(f"--prompt-weights has {len(weights)} values, but {where} gives {len(entries)} sets")
        entries = [entry | {"weight": weight} for entry, weight in zip(entries, weights, strict=True)]
    sets = tuple(PromptSet(**checked_entry(entry, PromptSet, FLAG_OF_KEY, where)) for entry in entries)
    refuse_repeated_names([each.name for each in sets], where)
    for each in sets:
        _check(each, sets, config, f"{where}: dataset {each.name!r}")
    if len(sets) < 2 and not data.prompt_config:
        return config
    if config.hooks.custom_rm_path not in (None, *TEACHER_REWARD):  # which would outrank a set's own grader
        sets = tuple(replace(s, custom_rm_path=TASK_REWARD) if s.rm_type and not s.custom_rm_path else s for s in sets)
    return replace(config, data=replace(data, prompt_data=sets[-1].path, sets=sets))


def _named(files: Sequence[str]) -> list[dict[str, Any]]:
    """By their stems, and where those are equal, by their folders and then their places too."""
    names = [_ENDING.sub("", Path(file).name) for file in files]
    for prefixes in ([Path(file).parent.name for file in files], range(1, len(files) + 1)):
        pairs = zip(prefixes, names, strict=True)
        names = [f"{prefix}-{name}" if names.count(name) > 1 else name for prefix, name in pairs]
    return [{"name": name, "path": file} for name, file in zip(names, files, strict=True)]


def _check(one: PromptSet, sets: Sequence[PromptSet], config: Config, where: str) -> None:
    if one.weight is None and any(each.weight is not None for each in sets):
        raise UsageError(f"{where} has no weight; give every set one, or none")
    if one.weight is not None and one.weight <= 0:
        raise UsageError(f"{where}: its weight (--prompt-weights) must be above 0, not {one.weight:g}")
    for key in ("max_prompt_len", "max_response_len"):
        own, limit = getattr(one, key), getattr(config.rollout, FLAG_OF_KEY[key])
        if own and limit and own > limit:
            flag = "--" + FLAG_OF_KEY[key].replace("_", "-")
            raise UsageError(f"{where}: {key} {own} exceeds {flag} {limit}, for which memory is planned")
