"""The training step with and without shared prefixes: timed on this CPU, and traced for Qwen3.5-27B.

    python -m benchmarks.shared_prefixes [timed|traced] [--model layers|head] [--budget TOKENS]

The models are those of `benchmarks.recomputation`. The trainers take turns, each on one thread.
A step is timed in CPU seconds, packing included. Peak memory is the whole process's.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.recomputation import LAYERS
from harness.training import grouped_sequences, train_rollout, trainer_config

SAMPLES, PROMPT, ANSWER, STEPS = 8, 4096, 128, 4
TRACED_PROMPT, TRACED_ANSWER = 120 * 1024, 2 * 1024


@cache
def stepper(model: Path, budget: int, mode: str) -> Callable:
    from slimecp.trainer import Trainer

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    config = trainer_config(model, "--max-tokens-per-gpu", budget, "--share-prefixes", mode, "--lr", 0, batch=SAMPLES)
    trainer = Trainer(config)
    return lambda sequences: train_rollout(trainer, config, sequences)


def step(model: Path, budget: int, mode: str, groups: list[tuple[int, list[int]]]) -> tuple[float, float, float]:
    """Seconds, peak GiB and the gradient's norm."""
    train, sequences = stepper(model, budget, mode), grouped_sequences(groups)
    start = time.process_time()
    report = train(sequences)
    return (
        time.process_time() - start,
        report.rollout["memory/actor_train_peak_gib"],
        report.steps[0]["train/grad_norm"],
    )


def timed(model: Path, budget: int) -> None:
    cases = {
        "one prompt": [(PROMPT, [ANSWER] * SAMPLES)],
        "nothing to share": [(PROMPT // SAMPLES, [ANSWER])] * SAMPLES,
    }
    spawn = multiprocessing.get_context("spawn")
    for name, groups in cases.items():
        with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
            # Peak memory needs a process for each side. But two that do the same work can differ by a tenth in time.
            sides = {"auto": first, "off": second if len(groups) == 1 else first}
            rounds = [
                [side.submit(step, model, budget, mode, groups).result() for mode, side in sides.items()]
                for _ in range(STEPS if len(groups) == 1 else 3 * STEPS)
            ]
            auto, off = ([*map(statistics.median, zip(*side[1:], strict=True))] for side in zip(*rounds, strict=True))
            assert abs(auto[2] / off[2] - 1) < 1e-4, f"the gradient norms differ: {auto[2]} and {off[2]}"
            print(f"{name}: auto {auto[0]:.2f} s, off {off[0]:.2f} s: {off[0] / auto[0]:.2f}x as fast")
            if sides["off"] is second:
                print(f"  peak memory: auto {auto[1]:.2f} GiB, off {off[1]:.2f} GiB")


def traced(folder: Path) -> None:
    """Each stage's first rank, which holds answers and so also runs the head."""
    from benchmarks.memory import REFERENCE, configure
    from benchmarks.memory_trace import trace_stage
    from slimecp.packing import pack_rollout
    from slimecp.planner.estimate import GIB
    from slimecp.planner.plan import make_plan
    from slimecp.planner.workload import Workload

    sequences = grouped_sequences([(TRACED_PROMPT, [TRACED_ANSWER] * SAMPLES)])
    job = f"""{REFERENCE} --rollout-max-context-len {TRACED_PROMPT + TRACED_ANSWER} --n-samples-per-prompt {SAMPLES}
        --rollout-max-prompt-len {TRACED_PROMPT} --rollout-max-response-len {TRACED_ANSWER} --rollout-batch-size 1
        --global-batch-size {SAMPLES} --use-dynamic-batch-size
        --max-tokens-per-gpu {(TRACED_PROMPT + SAMPLES * TRACED_ANSWER) // 8}"""
    flops = {}
    for mode in ("auto", "off"):
        config = configure(folder, "27B", f"{job} --share-prefixes {mode}")
        plan, ((share,),) = make_plan(config), pack_rollout(sequences, config)
        batch, count = share.micro_batches[0], len(share.micro_batches)
        work = Workload.of_lengths(batch.lengths, batch.shared)
        stages = [trace_stage(config, work, stage, batch=batch) for stage in range(len(plan.stages))]
        flops[mode] = count * sum(phases["actor_train"].flops for phases in stages)
        peak = max(phase.peak for phases in stages for phase in phases.values())
        print(
            f"{mode}: {count} micro-batch(es), {flops[mode] / 1e12:,.0f} TFLOP, {peak / GIB:.1f} GiB of tensors; "
            f"planned {plan.peak / GIB:.1f} of {plan.capacity / GIB:.0f} GiB in all"
        )
    print(f"{flops['off'] / flops['auto']:.2f}x fewer FLOPs")


def main() -> None:
    from benchmarks.models import small_hybrid
    from slimecp.cli.quickstart.model import write_checkpoint

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("timed", "traced"))
    parser.add_argument("--model", choices=("head", "layers"), default="layers")
    parser.add_argument("--budget", type=int, default=9216, help="tokens per micro-batch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.part != "traced":
            small_hybrid(folder) if args.model == "head" else write_checkpoint(folder, "qwen3_5_text", LAYERS)
            timed(folder, args.budget)
        if args.part != "timed":
            traced(folder)


if __name__ == "__main__":
    main()
