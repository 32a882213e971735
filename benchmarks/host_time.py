"""The host's CPU time and launches for a micro-batch of the reference job, beside the GPU's modelled time.

python -m benchmarks.host_time [--sizes 27B 35B-A3B] [--stages 0 1] [--micro-batches 6] [FLAGS]

One trainer rank of the launcher's job runs on the null GPU, with compiled kernels. The driver's and NCCL's own work
on the host is not in these times, and FlashAttention's kernels are not among the launches.
Exits 1 if the 27B misses a target.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.tables import table
from harness import null_gpu
from harness.launchers import launcher_flags
from harness.null_gpu import probes
from slimecp.batch import TrainSequence
from slimecp.config import parse_config
from slimecp.packing import pack_rollout
from slimecp.planner.estimate import Estimator
from slimecp.planner.hardware import DEFAULT_GPU
from slimecp.planner.step_time import Clock
from slimecp.planner.workload import Workload

MEDIANS, SPREAD, PROMPT = (8192, 30_000), 0.8, 200
MOST_HOST_SHARE, MOST_LAUNCHES = 1 / 3, 2500
# In the middle of its CP and TP groups, where it has the most to do for its peers.
RANK_IN_STAGE = 13
REPEATS = 3  # the fastest counts: a machine's other work only adds


def rollout(config, median):
    """Log-normal lengths. A group's samples begin with one prompt."""
    random, group = np.random.default_rng(0), config.rollout.n_samples_per_prompt
    lengths = random.lognormal(np.log(median), SPREAD, config.rollout.global_batch_size)
    sequences = []
    for index, length in enumerate(lengths.clip(PROMPT + 1, config.rollout.rollout_max_context_len).astype(int)):
        tokens, response = np.full(length, index, np.int32), int(length) - PROMPT
        tokens[:PROMPT] = index // group
        log_probs = np.zeros(response, np.float32)
        sequences.append(TrainSequence(tokens, np.ones(response, bool), response, 1.0, 1.0, log_probs, index=index))
    return sequences


def some_of(step, count):
    picks = np.linspace(0, len(step.micro_batches), count, endpoint=False) + len(step.micro_batches) / (2 * count)
    return replace(step, micro_batches=tuple(step.micro_batches[int(pick)] for pick in picks))


def measure(config, stage, count):
    """Times are of the whole of `train`. Its optimizer step thus weighs on these few micro-batches, not on hundreds."""
    from harness.null_gpu import rank
    from slimecp.trainer import Trainer, passes

    rank.become(config, stage * config.world_size // len(config.stage_layers) + RANK_IN_STAGE)
    trainer, spent, run = Trainer(config), [], passes.Passes.forward_backward
    trainer.open_communicators()

    def counting(*arguments):
        before, collectives = probes.counts(), probes.nccl_call_count()
        results = run(*arguments)
        spent[:] = probes.counts() - before, probes.nccl_call_count() - collectives
        return results

    mock.patch.object(passes.Passes, "forward_backward", counting).start()
    estimator, clock, rows = Estimator(config, trainer.capacity()), Clock(config, DEFAULT_GPU), []
    for median in MEDIANS:
        ((whole,), *_) = pack_rollout(rollout(config, median), config, trainer.capacity())
        step, seconds = some_of(whole, count), []
        for rollout_id in range(1 + REPEATS):  # the first compiles and allocates
            start = time.process_time()
            trainer.train(rollout_id, [step])
            seconds.append((time.process_time() - start) / count)
        works = [Workload.of_lengths(batch.lengths, batch.shared) for batch in step.micro_batches]
        plans = [estimator.stages(config, work) for work in works]
        card = np.mean([clock.card_seconds(config, *each)[stage] for each in zip(works, plans, strict=True)])
        replayed = np.mean([sum(len(run.kept) for run in plan[stage].runs if run.recomputed) for plan in plans])
        host, (counts, collectives) = min(seconds[1:]), spent
        rows.append(
            {
                "stage": stage,
                "median length": median,
                "micro-batches in a step": len(whole.micro_batches),
                "tokens in each": round(np.mean([work.micro_batch_tokens for work in works])),
                "host, s": host,
                "GPU (modelled), s": card,
                "host / GPU": host / card,
                "launches": round(counts.launches / count),
                "cuBLAS calls": round(counts.products / count),
                "NCCL calls": round(collectives / count),
                "host for a pass through a layer, ms": 1000 * host / (3 * config.stage_layers[stage] + replayed),
            }
        )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", default=["27B", "35B-A3B"], choices=["27B", "35B-A3B"])
    parser.add_argument("--stages", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--micro-batches", type=int, default=6, help="how many of a step's are run")
    options, flags = parser.parse_known_args()
    from benchmarks.host_time import measure  # under a name that the other process can import

    rows = []
    with tempfile.TemporaryDirectory() as folder, null_gpu.Process() as process:
        process.call(exec, "import slimecp.trainer")
        for size in options.sizes:
            given = launcher_flags(f"run-qwen3.5-{size}-128k.sh", Path(folder), draft=False)
            config = parse_config([*given, *flags], "plan")
            for stage in options.stages:
                found = process.call_in_fork(measure, config, stage, options.micro_batches, timeout=1800)
                rows += [{"model": size, **row} for row in found]
    print(table(rows))
    dense = [row for row in rows if row["model"] == "27B"]
    return any(row["host / GPU"] > MOST_HOST_SHARE or row["launches"] > MOST_LAUNCHES for row in dense)


if __name__ == "__main__":
    sys.exit(main())
