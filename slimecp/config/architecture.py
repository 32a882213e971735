"""Reads a model's architecture from its Hugging Face `config.json`, without importing transformers."""

import json
from pathlib import Path
from typing import Any

from slimecp.blocks import Architecture
from slimecp.config.rope_override import Override
from slimecp.errors import UsageError
from slimecp.families import READERS, REFUSED


def read_architecture(folder: Path, override: Override | None = None) -> Architecture:
    path, config = folder / "config.json", read_config_json(folder)
    try:
        return override.applied(config, _architecture) if override else _architecture(config)
    except KeyError as error:
        raise UsageError(f"{path} lacks the key {error}") from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from None


def read_config_json(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return config


def _architecture(config: dict[str, Any]) -> Architecture:
    model_type = config["model_type"]
    if model_type in REFUSED:
        raise ValueError(f"model_type {model_type!r} is not supported: slimecp has no {REFUSED[model_type]}")
    if model_type not in READERS:
        raise ValueError(f"model_type {model_type!r} is not supported; choose from {', '.join(READERS)}")
    return READERS[model_type](config)
