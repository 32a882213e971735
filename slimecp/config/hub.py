"""Turns a folder or a Hugging Face hub name into a local folder."""

import contextlib
import re
from pathlib import Path

from slimecp.errors import UsageError

CONFIG_FILES = ("config.json",)
TOKENIZER_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
ALL_FILES = (*TOKENIZER_FILES, "*.safetensors")

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def local_folder(name: str, flag_name: str, files: tuple[str, ...]) -> Path:
    """`name` itself if it is a folder, else the hub cache's copy, with at least `files` downloaded."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path.absolute()
    if path.is_file():
        raise UsageError(f"{flag_name} {name} is a file; give the folder that holds the model")
    # `models/typo` is a mistyped path, not a hub name, when `models` is here.
    if not _HUB_NAME.fullmatch(name) or path.parent.is_dir():
        raise UsageError(f"{flag_name} {name!r}: no such folder")
    return _download(name, flag_name, files)


def _download(name: str, flag_name: str, files: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and most jobs name a folder
    from huggingface_hub.utils import disable_progress_bars

    try:
        with contextlib.nullcontext() if files == ALL_FILES else disable_progress_bars():  # only weights take long
            return Path(snapshot_download(name, allow_patterns=list(files), ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client raises its own, HTTP and file errors, with no common base
        cause = " ".join(str(error).split()) or type(error).__name__
        raise UsageError(f"{flag_name} {name} is not a folder, and downloading it failed: {cause}") from None
