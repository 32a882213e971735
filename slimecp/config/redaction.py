"""Takes keys and passwords out of values that are stored or shown."""

import json
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(api|admin|access|auth|private|wandb)_?keys?$|secret|passw|credential|authorization|cookie"
    r"|(^|_)(hf|hub|auth|api|access|bearer|session|github)_?token$"
)
_USER_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]*@")
_KEY_IN_QUERY = re.compile(r"([?&][\w.-]{0,40}(?:key|token|secret|sig|passw|auth|cred)[\w.-]{0,40}=)[^&\s]+", re.I)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.lower().replace("-", "_")))


def redacted(value: Any) -> Any:
    """Hides what stands under a secret's name at any depth, in JSON text too, and the credentials in addresses."""
    if isinstance(value, Mapping):
        return {key: HIDDEN if is_secret_name(str(key)) else redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    if not isinstance(value, str):
        return value
    if (parsed := _json_object(value)) and (clean := redacted(parsed)) != parsed:
        return json.dumps(clean, ensure_ascii=False)
    return _KEY_IN_QUERY.sub(rf"\1{HIDDEN}", _USER_IN_ADDRESS.sub(f"{HIDDEN}@", value))


def _json_object(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None
