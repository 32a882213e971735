"""From command-line tokens to typed values, by a parser built from the sections' fields."""

import argparse
import difflib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, get_args, get_origin

from slimecp.config.flags import Flag, flags_of
from slimecp.config.job import FLAGS, SECTIONS
from slimecp.config.passthrough import split_passthrough
from slimecp.config.secrets import flags_from_file
from slimecp.config.sections.unsupported import REFUSED_PREFIXES
from slimecp.errors import UsageError

SPELLINGS = frozenset(spelling for item in FLAGS.values() for spelling in item.spellings)


@dataclass
class Arguments:
    """What the user set, before any default is filled in."""

    values: dict[str, Any] = field(default_factory=dict)
    passed: dict[str, list[str]] = field(default_factory=dict)  # --sglang-* and --router-*
    repeated: dict[str, list[Any]] = field(default_factory=dict)  # of flags whose attribute is only their last value
    custom: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_arguments(argv: Sequence[str], program: str) -> Arguments:
    own, passed = split_passthrough([*argv, *flags_from_file()], SPELLINGS)
    namespace, unknown = _build_parser(program).parse_known_args(own)
    arguments = Arguments(passed=passed, problems=_unknown_tokens(unknown))
    for key, raw in vars(namespace).items():
        item = FLAGS[key]
        try:
            if item.options.repeatable and not item.takes_list:
                arguments.repeated[key] = list(dict.fromkeys(map(item.convert, reversed(raw))))[::-1]
                raw = raw[-1]
            arguments.values[key] = item.convert(raw)
        except ValueError as error:
            arguments.problems.append(f"{item.name} {error}")
    return arguments


def section_heading(section: Any) -> tuple[str, str]:
    """A section's title and introduction, from its docstring."""
    title, _, introduction = inspect.cleandoc(section.__doc__).partition("\n\n")
    return title, introduction


def value_name(item: Flag) -> str:
    """What stands for the flag's value in help texts."""
    if item.kind is bool:
        return ""
    if item.choices:
        return "|".join(item.choices)
    if get_origin(item.kind) is dict:
        return "JSON"
    kind = get_args(item.kind)[0] if item.takes_list else item.kind
    return "PATH" if item.options.path or item.key.endswith("_path") else {int: "N", float: "X"}.get(kind, "TEXT")


def default_text(item: Flag) -> str:
    if item.options.derived:
        return item.options.derived
    return "" if item.kind is bool or item.default in (None, (), {}) else str(item.default)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))


def _build_parser(program: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=program,
        usage="%(prog)s FLAGS",
        description="Takes slime's flags. Any SGLang server option --x is --sglang-x, any router option --router-x.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for section in SECTIONS.values():
        group = parser.add_argument_group(*section_heading(section))
        for item in flags_of(section):
            default = default_text(item)
            text = item.options.help + (f" (default: {default})" if default else "")
            group.add_argument(item.name, dest=item.key, help=text.replace("%", "%%"), **_action(item))
    return parser


def _action(item: Flag) -> dict[str, Any]:
    if item.options.negatable:
        return {"action": argparse.BooleanOptionalAction}
    if item.kind is bool:
        return {"action": "store_false" if item.default else "store_true"}
    if item.options.repeatable:
        return {"action": "append", "metavar": value_name(item)}
    return {"nargs": "+" if item.takes_list else None, "metavar": value_name(item)}


def _unknown_tokens(tokens: list[str]) -> list[str]:
    problems = []
    after_unknown_flag = False
    for token in tokens:
        if token.startswith("--"):
            problems.append(_unknown_flag(token.partition("=")[0]))
            after_unknown_flag = True
        elif not after_unknown_flag:
            problems.append(f"unexpected argument {token!r}: the flag before it takes no further value")
    return list(dict.fromkeys(problems))


def _unknown_flag(name: str) -> str:
    for prefix, reason in REFUSED_PREFIXES.items():
        if name.startswith(prefix):
            return f"{name} is refused: {reason}"
    spelt = name.replace("_", "-")
    completions = sorted(
        (known for known in SPELLINGS if known.startswith(spelt)), key=lambda known: (len(known), known)
    )
    matches = completions or difflib.get_close_matches(spelt, SPELLINGS, n=1, cutoff=0.7)
    return f"unknown flag {name}" + (f"; did you mean {matches[0]}?" if matches else "")
