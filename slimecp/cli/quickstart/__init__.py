"""`slimecp quickstart`: builds a small Qwen3.5 hybrid and trains it by RL, at CP2, on this machine."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from slimecp.cli import train
from slimecp.cli.quickstart.job import job_flags, write_inputs
from slimecp.config import parse_config
from slimecp.config.fp8 import asks_for_fp8_weights
from slimecp.config.parser import read_arguments
from slimecp.errors import UsageError
from slimecp.recovery import FolderLock
from slimecp.tracking.report import write_report

logger = logging.getLogger(__name__)

_FOLDER = Path("runs/quickstart")


def main(argv: Sequence[str]) -> int:
    # A mistyped flag should cost neither the last run's files nor the warm start.
    arguments = read_arguments([*job_flags(_FOLDER), *argv], "slimecp quickstart")
    if arguments.problems:
        raise UsageError("\n".join(arguments.problems))
    flags = job_flags(_FOLDER, lora=bool(arguments.values.get("lora_rank")))
    if len(arguments.repeated["prompt_data"]) > 1 or "prompt_config" in arguments.values:  # they replace its prompts
        del flags[flags.index("--prompt-data") : flags.index("--prompt-data") + 2]
    flags += argv
    logger.info("Building a small Qwen3.5 hybrid in %s, with a short supervised warm start", _FOLDER)
    try:
        with FolderLock({"the quickstart's folder": _FOLDER}):
            shutil.rmtree(_FOLDER)
        write_inputs(_FOLDER, fp8=asks_for_fp8_weights(argv))
    except OSError as error:
        raise UsageError(f"cannot write to {_FOLDER.resolve()}: {error}") from None
    logger.info(
        "The task: answer `73920=` with its first digit. The warm start picks any of the five, so it scores 0.2"
    )
    train.main(flags)
    metrics = Path(parse_config(flags).tracking.metrics_file or _FOLDER)
    print(f"Metrics: {metrics}\nReport:  {write_report([metrics])}")
    return 0
