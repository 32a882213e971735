"""Keeps keys that were given as flags off command lines, where every user of a machine can read them."""

import functools
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from slimecp.config.job import FLAGS
from slimecp.errors import UsageError
from slimecp.system import scoped

# The variable that may stand in for each flag.
ENGINE_KEYS = {
    "--sglang-api-key": "SLIMECP_SGLANG_API_KEY",
    "--sglang-admin-api-key": "SLIMECP_SGLANG_ADMIN_API_KEY",
}
_FILE_VARIABLE = "SLIMECP_SECRETS_FILE"
_SECRET_FLAGS = {*ENGINE_KEYS, *(item.name for item in FLAGS.values() if item.options.secret)}


def hide_secrets() -> None:
    """Masks them in the process list and in `sys.argv`. Ray and Weights & Biases record both."""
    title = _masked(sys.orig_argv)
    if title != sys.orig_argv:
        with scoped.variable("SPT_NOENV", "1"):  # else it overwrites /proc/self/environ
            from setproctitle import setproctitle

            setproctitle(" ".join(title))
        sys.orig_argv, sys.argv = title, _masked(sys.argv)


@contextmanager
def secrets_in_file(command: Sequence[str], folder: Path | None = None) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The command without its secret flags, and the variable by which a job finds them in a private file."""
    taken = [position for flag, values in _occurrences(command) for position in sorted({flag, *values})]
    if not taken:
        yield list(command), {}
        return
    with tempfile.NamedTemporaryFile("w", dir=folder, prefix=".slimecp-secrets-") as file:
        print(json.dumps([command[position] for position in taken]), file=file, flush=True)
        yield [word for position, word in enumerate(command) if position not in taken], {_FILE_VARIABLE: file.name}


@functools.cache
def flags_from_file() -> list[str]:
    """Taken once, since the file goes with the launcher, which a job's other processes may outlive."""
    if not (path := os.environ.pop(_FILE_VARIABLE, None)):
        return []
    try:
        return list(json.loads(Path(path).read_bytes()))
    except OSError as error:
        raise UsageError(f"the launcher left this job's keys in {path}, which cannot be read: {error}") from None


def _masked(words: Sequence[str]) -> list[str]:
    masked = list(words)
    for flag, values in _occurrences(words):
        for position in values:
            value = words[position].partition("=")[2] if position == flag else words[position]
            masked[position] = words[position].removesuffix(value) + "***"[: len(value)]
    return masked


def _occurrences(words: Sequence[str]) -> Iterator[tuple[int, range]]:
    """The position of each secret flag, and those of its values."""
    for position, word in enumerate(words):
        flag, equals, _ = word.partition("=")
        if flag in _SECRET_FLAGS:
            following = sum(1 for _ in takewhile(lambda each: not each.startswith("--"), words[position + 1 :]))
            yield position, range(position + (not equals), position + 1 + following)
