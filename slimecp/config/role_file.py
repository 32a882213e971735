"""Reads --megatron-config-path: slime's YAML of overrides for the actor and the critic."""

from typing import Any

from slimecp.config.job import FLAGS
from slimecp.config.parser import Arguments
from slimecp.config.yaml_files import read_mapping
from slimecp.errors import UsageError

_FLAG = "--megatron-config-path"
_ROLES = ("actor", "critic")
_FROM_THE_FLAGS = ("num_nodes", "num_gpus_per_node")


def read_roles(arguments: Arguments) -> dict[str, dict[str, Any]]:
    """Each role's overrides of flags, as typed values. Other keys become attributes of `args`."""
    roles: dict[str, dict[str, Any]] = {}
    if (path := arguments.values.get("megatron_config_path")) is None:
        return roles
    where = f"{_FLAG} {path}"
    entries = read_mapping(path, _FLAG).get("megatron")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"{where} must hold `megatron:`, a list of entries with `role` and `overrides`")
    for entry in entries:
        role = entry.get("role")
        if role not in _ROLES:
            raise UsageError(f"{where}: each entry's `role` must be actor or critic, not {role!r}")
        if role in roles:
            raise UsageError(f"{where} has two entries for the {role}")
        if stray := [key for key in entry if key not in ("name", "role", "overrides", "args")]:
            raise UsageError(f"{where}: the {role}'s {stray[0]!r} belongs under `overrides`")
        if "overrides" in entry and "args" in entry:
            raise UsageError(f"{where}: the {role} has both `overrides` and its alias `args`")
        overrides = entry.get("overrides", entry.get("args")) or {}
        if not isinstance(overrides, dict):
            raise UsageError(f"{where}: the {role}'s `overrides` must be `key: value` lines")
        roles[role] = _typed(overrides, arguments, f"{where}: the {role}'s")
    return roles


def _typed(overrides: dict[Any, Any], arguments: Arguments, whose: str) -> dict[str, Any]:
    values = {}
    for key, raw in overrides.items():
        spelt = str(key).lstrip("-").replace("-", "_")
        if key in _FROM_THE_FLAGS:
            arguments.notices.append(f"{whose} {key} has no effect: both roles run on the --actor-num-* GPUs")
        elif key in FLAGS:
            try:
                values[key] = FLAGS[key].convert(raw)
            except ValueError as error:
                arguments.problems.append(f"{whose} {key} {error}")
        elif spelt in FLAGS:
            arguments.problems.append(f"{whose} {key} must be written {spelt}")
        else:
            arguments.notices.append(f"{whose} {key} names no flag; only plugins see it, as args.{key}")
            arguments.custom[str(key)] = raw
    return values
