"""Keeps keys that were given as flags off command lines, where every user of a machine can read them."""

import sys
from collections.abc import Container, Iterator, Sequence

from slimecp.config.job import FLAGS
from slimecp.system import scoped

# The variable that may stand in for each flag.
ENGINE_KEYS = {
    "--sglang-api-key": "SLIMECP_SGLANG_API_KEY",
    "--sglang-admin-api-key": "SLIMECP_SGLANG_ADMIN_API_KEY",
}
_SECRET_FLAGS = {*ENGINE_KEYS, *(item.name for item in FLAGS.values() if item.options.secret)}


def hide_secrets() -> None:
    """Masks them in the process list and in `sys.argv`. Ray and Weights & Biases record both."""
    title = _masked(sys.orig_argv)
    if title != sys.orig_argv:
        with scoped.variable("SPT_NOENV", "1"):  # else it overwrites /proc/self/environ
            from setproctitle import setproctitle

            setproctitle(" ".join(title))
        sys.orig_argv, sys.argv = title, _masked(sys.argv)


def move_keys_to_variables(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command without the engines' keys, and the variables that give them to it instead."""
    found = list(_occurrences(command, ENGINE_KEYS))
    taken = {position for _, _, positions in found for position in positions}
    rest = [word for position, word in enumerate(command) if position not in taken]
    return rest, {ENGINE_KEYS[flag]: value for flag, value, _ in found}


def _masked(words: Sequence[str]) -> list[str]:
    masked = list(words)
    for _, value, positions in _occurrences(words, _SECRET_FLAGS):
        masked[positions[-1]] = words[positions[-1]].removesuffix(value) + "***"[: len(value)]
    return masked


def _occurrences(words: Sequence[str], flags: Container[str]) -> Iterator[tuple[str, str, range]]:
    for position, word in enumerate(words):
        flag, equals, value = word.partition("=")
        if flag in flags and equals:
            yield flag, value, range(position, position + 1)
        elif flag in flags and position + 1 < len(words) and not words[position + 1].startswith("--"):
            yield flag, words[position + 1], range(position, position + 2)
