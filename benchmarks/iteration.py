"""The planner's estimate of an iteration, given this CPU's speeds, beside a live job on real SGLang.

    python -m benchmarks.iteration [--rollouts 4]

The speeds are those of a large product and a large copy, and the engine's overheads for a pass and for a request. Those
two come from probes that the job runs first: one sample decoding alone, then a batch of equal lengths. The compared
rollouts have log-normal lengths, which the planner reads from their metrics, as under --lengths-from. The job runs on
one core, and a phase's time is the CPU time of its busiest process, so that the machine's other work counts little.
"""

import argparse
import json
import os
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.tables import table
from harness.jobs import TRAIN, run, write_rows
from slimecp.config import parse_config
from slimecp.planner.decoding import Decoder, Overheads
from slimecp.planner.hardware import Gpu
from slimecp.planner.iteration import estimate_iteration
from slimecp.planner.lengths import Demand
from slimecp.planner.plan import make_plan
from slimecp.planner.step_time import MEMORY_EFFICIENCY, product_speed
from slimecp.tracking.past_lengths import past_lengths

GROUPS, GROUP_SIZE, PROMPT, MEDIAN, LIMIT = 8, 4, 32, 48, 256
BATCH = GROUPS * GROUP_SIZE
ALONE, TOGETHER = 129, 33
# The lengths of a rollout's first sample and of its others: to warm up, for a baseline, and the two probes.
PROBES = [(8, 8), (1, 1), (ALONE, 1), (TOGETHER, TOGETHER)]
SHAPES = {
    **{"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"head_dim": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}
FLAGS = f"""
    --device cpu --fp32 --actor-num-gpus-per-node 1 --rollout-num-gpus 1 --prompt-data prompts.jsonl
    --rollout-batch-size {GROUPS} --n-samples-per-prompt {GROUP_SIZE} --num-steps-per-rollout 1 --rm-type random
    --rollout-max-response-len {LIMIT} --max-tokens-per-gpu 1024 --metrics-file metrics.jsonl
    --custom-generate-function-path benchmarks.iteration.generate
    --rollout-sample-filter-path benchmarks.iteration.note_the_end
"""
_CLOCKS = "clocks.jsonl"
_started = set()


async def generate(args, sample, sampling_params):
    from slime.rollout.sglang_rollout import generate

    rollout, place = divmod(sample.index, BATCH)
    if rollout not in _started:
        _started.add(rollout)
        _note_the_clocks()
    if rollout < len(PROBES):
        length = PROBES[rollout][place > 0]
    elif rollout == args.num_rollout - 1:  # it only ends the training before it
        length = 1
    else:
        of_group, own = random.Random(f"group {sample.group_index}"), random.Random(sample.index)
        length = min(max(round(MEDIAN * of_group.lognormvariate(0, 0.6) * own.lognormvariate(0, 0.5)), 1), LIMIT)
    return await generate(args, sample, sampling_params | {"max_new_tokens": length, "ignore_eos": True})


def note_the_end(args, groups):
    _note_the_clocks()


def _note_the_clocks():
    family = {each.pid for each in psutil.Process().children(recursive=True)}
    clocks = {each.pid: each.info["cpu_times"] for each in psutil.process_iter(["cpu_times"]) if each.pid in family}
    with open(_CLOCKS, "a") as file:
        print(json.dumps({pid: times.user + times.system for pid, times in clocks.items() if times}), file=file)


def phases(folder):
    """Seconds of each rollout's generation, and of the training and the sync after it."""
    clocks = map(json.loads, (folder / _CLOCKS).read_text().splitlines())
    seconds = [max(after[pid] - before[pid] for pid in before.keys() & after) for before, after in pairwise(clocks)]
    return seconds[::2], seconds[1::2]


def this_cpu(config):
    """As a GPU whose rated speeds, at the planner's efficiencies, give the measured ones."""
    import torch

    def best(work):
        times = []
        for _ in range(5):
            start = time.process_time()
            work()
            times.append(time.process_time() - start)
        return min(times)

    torch.set_num_threads(1)
    matrix, source, target = torch.randn(1024, 1024), torch.ones(1 << 25), torch.ones(1 << 25)
    flops, copying = 2 * 1024**3 / best(lambda: matrix @ matrix), 2 * source.nbytes / best(lambda: target.copy_(source))
    print(f"Products run at {flops / 1e9:.0f} GFLOP/s, and copies move {copying / 1e9:.0f} GB/s.")
    rated = copying / MEMORY_EFFICIENCY
    return Gpu("CPU", 80, flops / product_speed(config, Gpu("", 0, 1, 1, 1, 1, 1)), rated, rated, rated, rated)


def overheads(bare, blocks, baseline, alone, together):
    """What the probes took for a pass beyond the bytes and FLOPs that `bare` counts."""
    one = (alone - baseline) / (ALONE - 1) - bare.token_seconds(1, PROMPT + ALONE / 2)
    batch = (together - baseline) / (TOGETHER - 1) - bare.token_seconds(BATCH, BATCH * (PROMPT + TOGETHER / 2))
    request = (batch - one) / (BATCH - 1)
    print(f"The engine takes {1e3 * (one - request):.1f} ms more for a pass, and {1e3 * request:.2f} ms for a request.")
    return Overheads((one - request) / blocks, request)


def compare(folder, flags):
    generation, training = phases(folder)
    records = (folder / "metrics.jsonl").read_text().splitlines()
    rollouts = [line for line in records if "rollout/response_len/median" in line][len(PROBES) : -1]
    (folder / "compared.jsonl").write_text("\n".join(rollouts))
    demand = Demand.of(
        config := parse_config(flags, "plan"), past_lengths(folder / "compared.jsonl", GROUPS, GROUP_SIZE)
    )

    plan, cpu, blocks = make_plan(config), this_cpu(config), sum(len(each.blocks) for each in config.architecture.stack)
    bare = Decoder(config, cpu, plan.capacity, overheads=Overheads(0, 0))
    decoder = Decoder(config, cpu, plan.capacity, overheads=overheads(bare, blocks, *generation[1 : len(PROBES)]))
    estimate = estimate_iteration(config, decoder, demand, plan.stages)
    generated, trained = fmean(generation[len(PROBES) : -1]), fmean(training[len(PROBES) :])
    figures = {
        "Generation": (estimate.generation, generated),
        "Training and sync": (estimate.training + estimate.sync, trained),
        "Iteration": (estimate.seconds, generated + trained),
    }
    return [
        {
            "Phase": phase,
            "Estimated, s": estimated,
            "Measured, s": measured,
            "Error": f"{estimated / measured - 1:+.0%}",
        }
        for phase, (estimated, measured) in figures.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollouts", type=int, choices=range(1, 11), default=4)
    options = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    from harness.models import tiny_checkpoint

    with tempfile.TemporaryDirectory() as name:
        folder, draw = Path(name), random.Random(0)
        write_rows(folder / "prompts.jsonl", [{"input": draw.randbytes(PROMPT // 2).hex()} for _ in range(200)])
        flags = [*FLAGS.split(), "--hf-checkpoint", str(tiny_checkpoint(folder / "model", "qwen3_5", **SHAPES))]
        run(folder, *TRAIN, *flags, "--num-rollout", len(PROBES) + options.rollouts + 1)
        print(table(compare(folder, flags)))


if __name__ == "__main__":
    main()
