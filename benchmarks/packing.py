"""Pipeline idle time and attention's balance across CP ranks, as packed and with nothing ordered. Both are simulated.

python -m benchmarks.packing --hf-checkpoint QWEN3_5_27B_FOLDER [--samples 256]
"""

import argparse
import time
from unittest.mock import patch

import numpy as np

from slimecp.batch import TrainSequence
from slimecp.config import parse_config
from slimecp.packing import pack_rollout, steps
from slimecp.planner.flops import forward_flops
from slimecp.planner.pipeline import run_in_order

CONTEXT, CP, SEEDS = 131072, 8, 5


def attention_work(lengths, balanced):
    """Each rank's query-key pairs, counted token by token. A balanced layout pairs the blocks by cost."""
    positions = np.concatenate([np.arange(1, length + 1) for length in lengths])
    blocks = np.pad(positions, (0, -len(positions) % (2 * CP))).reshape(2 * CP, -1).sum(1)
    blocks = np.sort(blocks) if balanced else blocks
    return (blocks + blocks[::-1])[:CP]


def as_given(items, *_):
    return range(len(items))


def measure(config, median, samples, balanced=True):
    idle, busiest, mean, seconds = [], 0, 0, 0
    for seed in range(SEEDS):
        lengths = np.random.default_rng(seed).lognormal(np.log(median), 0.8, samples).clip(100, CONTEXT).astype(int)
        sequences = [TrainSequence(np.full(n, i, np.int32), np.ones(n - 1, bool), n - 1) for i, n in enumerate(lengths)]
        start = time.process_time()
        ((step,),) = pack_rollout(sequences, config)
        seconds += time.process_time() - start
        packs = [batch.lengths for batch in step.micro_batches]
        costs = [sum(forward_flops(config.architecture, n, n - 1) for n in pack) for pack in packs]
        idle.append(run_in_order(costs, config.stage_layers).idle)
        for work in (attention_work(pack, balanced) for pack in packs):
            busiest, mean = busiest + work.max(), mean + work.mean()
    return len(packs), np.mean(idle), busiest / mean, seconds / SEEDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hf-checkpoint", required=True, help="only its config.json is read")
    parser.add_argument("--samples", type=int, default=256, help="per step and data-parallel rank")
    options = parser.parse_args()
    job = f"""--hf-checkpoint {options.hf_checkpoint} --actor-num-nodes 8 --tensor-model-parallel-size 4
        --pipeline-model-parallel-size 2 --context-parallel-size {CP} --global-batch-size {options.samples}"""
    batching = {"packed": f"--rollout-max-context-len {CONTEXT}", "one sample each": "--micro-batch-size 1"}
    print("| Micro-batches | Median length | Count | Idle, plain | Idle | Slowest rank, plain | Slowest rank |")
    print("|---|---|---|---|---|---|---|")
    slowest = 0
    for name, flags in batching.items():
        config = parse_config(f"{job} {flags}".split(), "plan")
        for median in (8_000, 30_000, 60_000):
            count, idle, imbalance, seconds = measure(config, median, options.samples)
            slowest = max(slowest, seconds)
            with patch.multiple(steps, busiest_order=as_given, balanced_order=as_given):
                _, plain_idle, plain, _ = measure(config, median, options.samples, balanced=False)
            figures = f"{plain_idle:.1%} | {idle:.1%} | {plain:.2f}x | {imbalance:.2f}x"
            print(f"| {name} | {median:,} | {count} | {figures} |")
    print(f"Packing a step took at most {slowest * 1000:.0f} ms of CPU time")


if __name__ == "__main__":
    main()
