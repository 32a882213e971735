"""How a dataclass field declares its command-line flag, and how text becomes that field's value."""

import json
import math
import os
import types
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin


@dataclass(frozen=True)
class FlagOptions:
    help: str
    name: str | None = None  # when it is not the field's name with dashes
    derived: str | None = None  # the default in words, when it depends on other flags
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    path: bool = False  # made absolute, because workers have another working directory
    secret: bool = False
    negatable: bool = False  # also has a --no- form
    repeatable: bool = False  # every occurrence adds an item
    needs: str | None = None  # has no effect unless this other field is set
    no_effect: bool = False  # `help` says why
    accepted: tuple[Any, ...] | None = None  # any other value is refused, and `help` says why


def flag(default: Any, help: str, **options: Any) -> Any:
    """A field set by a flag. Its annotation decides how the flag is parsed; see `FlagOptions` for the rest."""
    declared = FlagOptions(help, **options)
    metadata = {"flag": declared}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata, repr=not declared.secret)
    return field(default=default, metadata=metadata, repr=not declared.secret)


@dataclass(frozen=True)
class Flag:
    key: str  # the field's name, which is also slime's attribute name
    kind: Any  # the field's annotation without `| None`
    default: Any
    options: FlagOptions

    @property
    def name(self) -> str:
        return self.options.name or "--" + self.key.replace("_", "-")

    @property
    def spellings(self) -> tuple[str, ...]:
        negated = ("--no-" + self.name[2:],) if self.options.negatable else ()
        return (self.name, *negated)

    @property
    def takes_list(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    def convert(self, raw: Any) -> Any:
        """The value of command-line text or a YAML value. A ValueError's message completes "<flag> ..."."""
        if raw is None:
            if self.default is not None:
                raise ValueError("needs a value")
            return None
        value = convert_value(self.kind, raw)
        self._check_range(value)
        return absolute_path(value) if self.options.path else value

    def _check_range(self, value: Any) -> None:
        limits = self.options
        if limits.at_least is not None and value < limits.at_least:
            raise ValueError(f"must be at least {limits.at_least}, not {value}")
        if limits.above is not None and value <= limits.above:
            raise ValueError(f"must be above {limits.above}, not {value}")
        if limits.at_most is not None and value > limits.at_most:
            raise ValueError(f"must be at most {limits.at_most}, not {value}")
        if limits.below is not None and value >= limits.below:
            raise ValueError(f"must be below {limits.below}, not {value}")


def flags_of(section: Any) -> Iterator[Flag]:
    for item in fields(section):
        if options := item.metadata.get("flag"):
            kind = without_none(item.type)
            yield Flag(item.name, kind, {} if item.default is MISSING else item.default, options)


def without_none(annotation: Any) -> Any:
    members = get_args(annotation)
    return members[0] if types.NoneType in members else annotation


def absolute_path(text: str) -> str:
    if not text:
        raise ValueError("needs a path, not an empty string (is a shell variable unset?)")
    return os.path.abspath(os.path.expanduser(text))


def convert_value(kind: Any, raw: Any) -> Any:
    origin = get_origin(kind)
    if origin is tuple:
        return tuple(convert_value(get_args(kind)[0], item) for item in (raw if isinstance(raw, list) else [raw]))
    if origin is Literal:
        if raw not in get_args(kind):
            raise ValueError(f"must be one of {', '.join(get_args(kind))}, not {raw!r}")
        return raw
    if origin is dict:
        return _json_object(raw)
    if kind is bool:
        if not isinstance(raw, bool):
            raise ValueError(f"must be true or false, not {raw!r}")
        return raw
    if kind in (int, float):
        return _number(kind, raw)
    if raw is None or isinstance(raw, dict | list):
        raise ValueError(f"must be text, not {raw!r}")
    return str(raw)


def _json_object(raw: Any) -> dict[str, Any]:
    try:
        value = json.loads(raw) if isinstance(raw, str) else raw
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError('must be a JSON object, such as {"key": "value"}')
    return value


def _number(kind: type, raw: Any) -> float:
    wanted = "a whole number" if kind is int else "a finite number"
    try:
        number = math.nan if isinstance(raw, bool) else float(raw)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(f"must be {wanted}, not {raw!r}")
    if kind is float:
        return number
    try:
        return int(raw)  # exact beyond 2**53, which seeds can reach
    except ValueError:
        return int(number)  # such as 1e7
