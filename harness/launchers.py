"""The flags of the shipped launchers, pointed at local stand-ins for their model and data."""

import os
import subprocess
from pathlib import Path

from harness.shapes import SIZES, qwen35_shapes

SCRIPTS = Path(__file__).parents[1] / "scripts"
LAUNCHERS = sorted(path.name for path in SCRIPTS.glob("run-*.sh"))


def launcher_flags(name, folder):
    prompts = folder / "prompts.jsonl"
    prompts.touch()
    size = next((size for size in SIZES if f"-{size}" in name), None)
    # The one launcher for another model gives no shape flags, and takes its data as the first argument.
    arguments = ["--prompt-data", prompts] if size else [prompts]
    arguments += ["--hf-checkpoint", qwen35_shapes(folder, size or "0.8B")]
    environment = os.environ | {"DRY_RUN": "1", "SAVE_DIR": str(folder / "run")}
    entry, *flags = subprocess.check_output(
        ["bash", SCRIPTS / name, *arguments], env=environment, text=True
    ).splitlines()
    assert (SCRIPTS.parent / entry).is_file()
    return flags
