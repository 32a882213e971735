"""The flags of the shipped launchers, pointed at local stand-ins for their model and data."""

import os
import subprocess
from pathlib import Path

from harness.shapes import MOE_SIZES, SIZES, qwen3_moe_shapes, qwen35_shapes

SCRIPTS = Path(__file__).parents[1] / "scripts"
LAUNCHERS = sorted(path.name for path in SCRIPTS.glob("run-*.sh"))


def model_shapes(script, folder):
    """A folder with the `config.json` of the model that a script is named after."""
    if "retnet" in script:
        return SCRIPTS / "models/retnet-3B"
    if size := next((size for size in MOE_SIZES if f"qwen3-{size}" in script), None):
        return qwen3_moe_shapes(folder, size)
    return qwen35_shapes(folder, next((size for size in SIZES if f"-{size}" in script), "0.8B"))


def launcher_flags(name, folder, draft=True):
    prompts = folder / "prompts.jsonl"
    prompts.touch()
    # The launcher for SmolLM2 gives no shape flags, and takes its data as the first argument.
    arguments = [prompts] if "smollm2" in name else ["--prompt-data", prompts]
    arguments += ["--hf-checkpoint", model_shapes(name, folder)]
    environment = os.environ | {"DRY_RUN": "1", "SAVE_DIR": str(folder / "run")} | ({} if draft else {"MTP": "0"})
    entry, *flags = subprocess.check_output(
        ["bash", SCRIPTS / name, *arguments], env=environment, text=True
    ).splitlines()
    assert (SCRIPTS.parent / entry).is_file()
    return flags
