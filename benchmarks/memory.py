"""Peak memory of full-size jobs: the real trainer traced on tensors without data, beside the plan. Nothing is run.

Usage: python -m benchmarks.memory
"""

import tempfile
from pathlib import Path

from benchmarks.memory_trace import trace_first_mixer, trace_stage
from harness.shapes import qwen35_shapes
from slimecp.config import Config, parse_config
from slimecp.planner.estimate import GIB
from slimecp.planner.plan import make_plan

REFERENCE = (
    "--actor-num-nodes 8 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 --context-parallel-size 8 "
    "--sequence-parallel --recompute-granularity full --use-kl-loss --rollout-max-context-len 131072"
)
LORA = (
    "--lora-rank 32 --target-modules all-linear --actor-num-nodes 1 --tensor-model-parallel-size 2 "
    "--pipeline-model-parallel-size 1 --context-parallel-size 4"
)
ONE_GPU = "--actor-num-gpus-per-node 1 --use-kl-loss --rollout-max-context-len 32768"


def configure(folder: Path, size: str, flags: str, **overrides: int) -> Config:
    return parse_config(["--hf-checkpoint", str(qwen35_shapes(folder, size, **overrides)), *flags.split()], "plan")


def print_job(name: str, config: Config, baseline: bool = False) -> None:
    """The last column is the whole job's: the FLOPs of training, over three times those of a forward pass."""
    plan = make_plan(config)
    stages = [trace_stage(config, plan.work, index, baseline) for index in range(len(plan.stages))]
    training, forward = (sum(phases[phase].flops for phases in stages) for phase in ("actor_train", "log_probs"))
    for index, (stage, phases) in enumerate(zip(plan.stages, stages, strict=True)):
        traced = (phases["actor_train"].peak, max(phase.peak for phase in phases.values()))
        planned = () if baseline else (max(usage.tensors for usage in stage.phases.values()), stage.peak)
        cells = "".join(f"{size / GIB:>11.1f}" for size in traced + planned)
        print(f"{name:<44}{index:>6}{cells:<44}{training / (3 * forward):>11.3f}", flush=True)


def print_jobs(folder: Path) -> None:
    print(
        f"{'GiB per GPU':<44}{'stage':>6}{'traced':>11}{'traced':>11}{'planned':>11}{'planned':>11}{'executed /':>11}"
    )
    print(f"{'':<50}{'backward':>11}{'any phase':>11}{'tensors':>11}{'in all':>11}{'model':>11}")
    jobs = {
        "27B, 128K, 64 GPUs": ("27B", ""),
        "27B, 1M, 64 GPUs": ("27B", f"--rollout-max-context-len {1 << 20}"),
        "27B, 128K, 16 GPUs (CP2)": ("27B", "--actor-num-nodes 2 --context-parallel-size 2"),
        "35B-A3B, 128K, 64 GPUs (EP8)": ("35B-A3B", "--expert-model-parallel-size 8"),
        "27B, LoRA, 128K, 8 GPUs (TP2, CP4)": ("27B", LORA),
    }
    for name, (size, flags) in jobs.items():
        for setting in ("full", "auto"):
            config = configure(folder, size, f"{REFERENCE} {flags} --recompute-granularity {setting}")
            print_job(f"{name}, {setting}", config)
    print_job("27B, 128K, 64 GPUs, gathered, full logits", configure(folder, "27B", REFERENCE), baseline=True)
    plain = configure(folder, "4B", ONE_GPU)
    suggestion = make_plan(plain).suggestions[0].flags
    print_job("4B, 32K, 1 GPU", plain)
    print_job("  with the plan's first suggestion", configure(folder, "4B", f"{ONE_GPU} {suggestion}"))
    print(f"  ({suggestion})")


def print_mixers(folder: Path) -> None:
    print("\nOne GDN mixer of the 27B at TP1\n\nCP   saved at 128K, MiB   against CP1   exchanged, MiB")
    whole = None
    for cp in (1, 2, 4, 8):
        flags = f"--actor-num-gpus-per-node {cp} --context-parallel-size {cp}"
        trace = trace_first_mixer(configure(folder, "27B", flags, num_hidden_layers=1), [131_072])
        whole = whole or trace.saved
        print(f"{cp:2}{trace.saved / 2**20:21,.0f}{whole / trace.saved:13.2f}x{trace.exchanged / 2**20:17.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shapes:
        print_jobs(Path(shapes))
        print_mixers(Path(shapes))
