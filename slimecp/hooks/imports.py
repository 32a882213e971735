"""Imports plugins, with `slime` standing for the re-export files in plugins/site/."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from slimecp.errors import UsageError

_SITE = Path(__file__).parents[1] / "plugins" / "site"


def prepare_imports() -> None:
    """Puts site/ first, ahead of any slime checkout, here and in the processes that a plugin starts."""
    loaded = sys.modules.get("slime")
    if loaded is not None and str(_SITE / "slime") not in loaded.__path__:
        raise UsageError(f"slime was imported from {next(iter(loaded.__path__))} first, so plugins would run its code")
    site, working_directory = str(_SITE), os.getcwd()
    sys.path[:] = _with_plugin_folders(sys.path, site, working_directory)
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join(_with_plugin_folders(inherited, site, working_directory))


def load_function(path: str) -> Any:
    """The object at `package.module.name`."""
    module, _, name = path.rpartition(".")
    if not module or not name or "/" in path or ":" in path:
        raise ImportError("a plugin is named by a dotted path: package.module.name")
    prepare_imports()
    return getattr(importlib.import_module(module), name)


def _with_plugin_folders(entries: list[str], site: str, working_directory: str) -> list[str]:
    others = [entry for entry in entries if entry != site]
    return [site, *others] if working_directory in others else [site, working_directory, *others]
