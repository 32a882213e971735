"""The 27B and 35B-A3B launchers' own flags take an engine and trainer ranks through two iterations on the null GPU.

python -m benchmarks.rehearsal [--sizes 27B 35B-A3B] [--parts trainer engine] [--card sm_90] [FLAGS]

The trainer's kernels are compiled for the card. Exits 1 if a rehearsal finds a fault.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.tables import table
from harness import null_gpu
from harness.launchers import launcher_flags
from slimecp.config import parse_config
from slimecp.planner.estimate import GIB, RESTING_ENGINE

SIZES = ("27B", "35B-A3B")
_TIMEOUT = 3600


def launcher_config(size, folder, flags=()):
    return parse_config([*launcher_flags(f"run-qwen3.5-{size}-128k.sh", folder), *map(str, flags)], "plan")


def trainer_row(config, stage):
    """For the first rank of the stage. Call it on the null GPU."""
    from harness.null_gpu.trainer_rehearsal import rehearse_trainer

    seen = rehearse_trainer(config, stage * config.world_size // len(config.stage_layers), weights=False)
    training = seen.memory["training"]
    return {
        "stage": stage,
        "micro-batches": seen.micro_batches,
        "tensors synced": seen.synced_tensors or None,  # only rank 0 is told
        "communicators": len(seen.communicators),
        "GiB allocated": training.allocated / GIB,
        "planned": training.planned / GIB,
        "reserved": training.reserved / GIB,
        "reserved in a sync": seen.memory["sync"].reserved / GIB,
        "offloaded": seen.memory["offloaded"].reserved / GIB,
        "faults": "; ".join(seen.faults),
    }


def trainer_rows(config, _, card):
    stages = range(len(config.stage_layers))
    return [null_gpu.call(trainer_row, config, stage, card=card, timeout=_TIMEOUT) for stage in stages]


def engine_rows(config, folder, card):
    from harness.null_gpu.engine import rehearse_engine, shared_cards

    options = {"card": card, "compile_kernels": False, "variables": shared_cards(folder), "timeout": _TIMEOUT}
    seen = null_gpu.call(rehearse_engine, config, folder, **options)
    problems = {
        "it served other versions than it was sent": seen["versions"] != ["1", "2", "3"],
        "it keeps more at rest than the plan allows": max(seen["released"], default=0) * GIB > RESTING_ENGINE,
        "the trainer still holds a bucket": seen["kept_by_trainer"] > 0,
    }
    row = {
        "GPUs": config.cluster.rollout_num_gpus_per_engine,
        "GiB serving": max(seen["serving"]),
        "released": max(seen["released"], default=None),
        "cached tokens": seen["cached_tokens"],
        "running requests": seen["running_requests"],
        "faults": "; ".join(problem for problem, found in problems.items() if found),
    }
    return [row]


def main():
    parts = {"trainer": trainer_rows, "engine": engine_rows}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--card", choices=null_gpu.CARDS, default=null_gpu.CARDS[0])
    options, flags = parser.parse_known_args()
    failed = False
    for part in options.parts:
        rows = []
        for size in options.sizes:
            with tempfile.TemporaryDirectory() as folder:
                config = launcher_config(size, Path(folder), flags)
                rows += [{part: size} | row for row in parts[part](config, Path(folder), options.card)]
        print(table(rows), flush=True)
        failed |= any(row["faults"] for row in rows)
    return int(failed)


if __name__ == "__main__":
    from benchmarks import rehearsal  # the null GPU's process finds functions by their module's name

    sys.exit(rehearsal.main())
