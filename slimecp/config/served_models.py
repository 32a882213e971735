"""Reads the file of --sglang-config, in slime's form."""

import contextlib
import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slimecp.config import hub
from slimecp.config.architecture import read_architecture, read_config_json
from slimecp.config.interpolation import resolve_interpolations
from slimecp.config.job import FLAGS, Config
from slimecp.config.sections.fleets import EngineGroup, ServedModel
from slimecp.config.yaml_files import read_mapping
from slimecp.errors import UsageError

FLAG = "--sglang-config"

_MODEL_KEYS = ("name", "model_path", "update_weights", "num_gpus_per_engine", "server_groups", "engine_groups")
_GROUP_KEYS = ("worker_type", "num_gpus", "num_gpus_per_engine", "overrides")
_NAME = re.compile(r"\w[\w.-]{0,63}")
_KEYS = ("api_key", "admin_api_key")
# The trainer reads these too, or its defaults depend on them.
_FOR_THE_WHOLE_POLICY = (
    *("json_model_override_args", "quantization", "kv_cache_dtype", "dtype"),
    "enable_deterministic_inference",
)


def read_served_models(flags: dict[str, Any]) -> tuple[ServedModel, ...]:
    """Also sets the flags that the file implies."""
    path = flags.get("sglang_config")
    if not path or flags.get("debug_train_only") or flags.get("load_debug_rollout_data"):
        return ()
    where = f"{FLAG} {path}"
    entries = _mapping(resolve_interpolations(read_mapping(path, FLAG), where), ("sglang",), where).get("sglang")
    if not entries or not isinstance(entries, list):
        raise UsageError(f"{where} needs `sglang`: a list of models")
    models = tuple(_model(entry, index == 0, flags, where) for index, entry in enumerate(entries))
    names = [model.name for model in models]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{where} names the model {repeated[0]!r} twice")
    gpus = sum(group.gpus for model in models for group in model.groups)
    if flags.setdefault("rollout_num_gpus", gpus) != gpus:
        raise UsageError(f"{where}: its groups have {gpus} GPUs, but --rollout-num-gpus is {flags['rollout_num_gpus']}")
    flags["rollout_num_gpus_per_engine"] = next(g.gpus_per_engine for g in models[0].groups if not g.is_placeholder)
    return models


def with_frozen_weights(config: Config) -> Config:
    """Downloads those that are named by the hub."""
    models = list(config.fleets.models)
    for index, model in enumerate(models[1:], 1):
        where = f"{FLAG}: the model_path of {model.name!r}"
        folder = hub.local_folder(str(model.path), where, hub.ALL_FILES)
        own_format = any("load_format" in group.overrides for group in model.groups)
        if not (own_format or any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))):
            raise UsageError(f"{where}, {folder}, holds no weights")
        models[index] = replace(model, folder=folder)
    return replace(config, fleets=replace(config.fleets, models=tuple(models)))


def _model(raw: Any, is_policy: bool, flags: dict[str, Any], where: str) -> ServedModel:
    entry = _mapping(raw, _MODEL_KEYS, f"{where}: a model")
    if not _NAME.fullmatch(name := str(entry.get("name", ""))):
        raise UsageError(f"{where}: each model needs a `name` of up to 64 letters, digits, `_`, `-` and `.`")
    where = f"{where}: model {name!r}"
    listed = [entry[key] for key in ("server_groups", "engine_groups") if key in entry]
    if len(listed) != 1 or not isinstance(listed[0], list):
        raise UsageError(f"{where} needs one list of `server_groups`")
    size = _count(entry, "num_gpus_per_engine", flags.get("rollout_num_gpus_per_engine", 1), where)
    groups = tuple(_group(each, size, is_policy, f"{where}, group {n}") for n, each in enumerate(listed[0], 1))
    if all(group.is_placeholder for group in groups):
        raise UsageError(f"{where} has no `regular` group to serve it")

    checkpoint = str(flags.get("hf_checkpoint"))
    path = str(entry.get("model_path", checkpoint))
    is_checkpoint = Path(path).expanduser().resolve() == Path(checkpoint).expanduser().resolve()
    if not isinstance(takes_weights := entry.get("update_weights", is_checkpoint), bool):
        raise UsageError(f"{where}: update_weights must be true or false")
    if is_policy and not (takes_weights and is_checkpoint):
        raise UsageError(
            f"{where} comes first, so it is the policy: it must serve --hf-checkpoint and take its updates"
        )
    if is_policy:
        return ServedModel(name, groups)
    if takes_weights:
        raise UsageError(f"{where} needs `update_weights: false`: only the first model gets the trainer's weights")
    folder, architecture = hub.local_folder(path, f"{where}: model_path", hub.CONFIG_FILES), None
    _check_heads(folder, groups, where)
    with contextlib.suppress(UsageError):
        architecture = read_architecture(folder)
    return ServedModel(name, groups, path, folder, architecture)


def _group(raw: Any, default_size: int, is_policy: bool, where: str) -> EngineGroup:
    entry = _mapping(raw, _GROUP_KEYS, where)
    kind = entry.get("worker_type", "regular")
    if kind in ("prefill", "decode", "encoder"):
        raise UsageError(f"{where}: worker_type {kind} is refused: every engine does both prefill and decode")
    if kind not in ("regular", "placeholder"):
        raise UsageError(f"{where}: worker_type must be regular or placeholder, not {kind!r}")
    gpus = _count(entry, "num_gpus", None, where)
    if kind == "placeholder":
        return EngineGroup(gpus, 1, is_placeholder=True)
    if gpus % (size := _count(entry, "num_gpus_per_engine", default_size, where)):
        raise UsageError(f"{where}: num_gpus {gpus} is not a multiple of num_gpus_per_engine {size}")
    if not isinstance(given := entry.get("overrides", {}), dict):
        raise UsageError(f"{where}: overrides must hold `key: value` lines")
    overrides = {str(key).replace("-", "_"): value for key, value in given.items()}
    if "model_path" in overrides:
        raise UsageError(f"{where}: model_path belongs to the model, not to a group's overrides")
    if shared := [key for key in overrides if key in _KEYS + _FOR_THE_WHOLE_POLICY * is_policy]:
        flag = "--sglang-" + shared[0].replace("_", "-")
        raise UsageError(f"{where}: {shared[0]} cannot differ between groups; give {flag}")
    return EngineGroup(gpus, size, overrides=overrides)


def _check_heads(folder: Path, groups: Sequence[EngineGroup], where: str) -> None:
    try:
        fields = read_config_json(folder)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    heads = (fields.get("text_config") or fields).get("num_attention_heads")
    for group in groups:
        if isinstance(heads, int) and heads % group.gpus_per_engine and "enable_dp_attention" not in group.overrides:
            raise UsageError(f"{where}: num_gpus_per_engine {group.gpus_per_engine} cannot split its {heads} heads")


def _mapping(raw: Any, keys: Sequence[str], where: str) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise UsageError(f"{where} must hold `key: value` lines")
    if unknown := [str(key) for key in raw if key not in keys]:
        close = difflib.get_close_matches(unknown[0], keys, n=1)
        advice = f"did you mean {close[0]}?" if close else f"expected {', '.join(keys)}"
        raise UsageError(f"{where} has the unknown key {unknown[0]!r}; {advice}")
    return {key: value for key, value in raw.items() if value is not None}


def _count(entry: dict[str, Any], key: str, default: int | None, where: str) -> int:
    try:
        return int(FLAGS["rollout_num_gpus_per_engine"].convert(entry.get(key, default)))
    except ValueError as error:
        raise UsageError(f"{where}: {key} {error}") from None
