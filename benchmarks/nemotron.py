"""Nemotron 3 Nano 30B-A3B at 1M tokens on 64 GPUs of 80 GB: the plan beside a trace of the trainer. Nothing is run.

Usage: python -m benchmarks.nemotron
"""

import tempfile
from pathlib import Path

from benchmarks.memory import print_job
from benchmarks.memory_trace import trace_first_mixer
from harness.nemotron import nano_shapes
from slimecp.config import parse_config
from slimecp.planner.plan import make_plan

JOB = f"""--actor-num-nodes 8 --tensor-model-parallel-size 2 --context-parallel-size 32 --expert-model-parallel-size 8
--sequence-parallel --recompute-granularity full --use-kl-loss --rollout-max-context-len {1 << 20}"""


def configure(folder, flags):
    return parse_config(["--hf-checkpoint", str(folder), *flags.split()], "plan")


def main(parent):
    config = configure(nano_shapes(parent), JOB)
    print("GiB: stage; traced in backward and in any phase; planned tensors and in all. Then executed over model FLOPs")
    print_job("Nano, 1M, 64 GPUs (TP2, CP32, EP8)", config)
    print(
        f"fits: {make_plan(config).fits}\n\nWhat a rank of CP8 puts into the collectives of one Mamba-2 mixer, at TP1"
    )
    mixer = configure(nano_shapes(parent, 1), "--context-parallel-size 8")
    for tokens in 1 << 12, 1 << 17, 1 << 20:
        print(f"{tokens:>9,} tokens: {trace_first_mixer(mixer, [tokens]).exchanged / 2**20:.2f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shapes:
        main(Path(shapes))
