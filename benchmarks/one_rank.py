"""Times the real trainer as one rank of a job of any size, on one card, with random weights.

    python -m benchmarks.one_rank [--size 27B] [--stage 0] [--json FILE] [FLAGS]

FLAGS are train.py's, and override the reference job's; --hf-checkpoint needs only a config.json. Collectives are local
copies, so the time leaves out waiting for other ranks, and the MFU is an upper bound on the whole job's.
Without a GPU it runs a toy model, whose figures mean nothing.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import slimecp.trainer  # makes Megatron importable without a GPU

# isort: split
from megatron.core.pipeline_parallel import p2p_communication

from benchmarks import lone_rank
from benchmarks.tables import table
from harness.no_files import start_without_files
from harness.shapes import REFERENCE_JOB, SIZES, qwen35_shapes
from slimecp.batch import MicroBatch, TrainSequence, TrainStep
from slimecp.config import Config, parse_config
from slimecp.planner.card import card_bytes
from slimecp.planner.estimate import GIB, stage_stacks
from slimecp.planner.flops import causal_pairs, training_flops
from slimecp.planner.plan import DEFAULT_CARD, make_plan
from slimecp.planner.shapes import RankShape
from slimecp.planner.workload import Workload
from slimecp.weights.shards import Shard

FORMAT_VERSION = 1
ON_GPU = torch.cuda.is_available()
JOB = f"{REFERENCE_JOB} --num-rollout 100 {'' if ON_GPU else '--fp32 --rollout-max-context-len 256'}"
TOY = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 8, "num_attention_heads": 4, "head_dim": 16}
TOY |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
TOY_MLP = {"intermediate_size": 64}
TOY_EXPERTS = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_experts": 16}
SLOWEST = 15


def measure(config: Config, stage: int, micro_batches: int, steps: int) -> dict[str, Any]:
    """A stage's first rank holds the last block of the context, whose queries see every key."""
    plan = make_plan(config, card_bytes() or DEFAULT_CARD)
    config, stages = replace(config, device="cuda" if ON_GPU else "cpu"), len(config.stage_layers)
    lone_rank.become(stage * config.world_size // stages, config.world_size, config.device)
    _replace_files_and_stages(config, plan.work)
    step = _random_step(config, plan.work, micro_batches)
    trainer = slimecp.trainer.Trainer(config)
    trainer.train(0, [step])  # compiles and tunes
    lone_rank.received.clear()
    reports = [trainer.train(1 + index, [step]) for index in range(steps)]
    received = {group: size / steps for group, size in lone_rank.received.items() if size}
    metrics = reports[-1].rollout
    seconds = statistics.median(report.rollout["perf/actor_train_time"] for report in reports) / micro_batches
    tflops = _model_flops(config, stage, step.micro_batches[0].lengths) / seconds / 1e12
    backward = plan.stages[stage].phases["backward"]
    return {
        "format_version": FORMAT_VERSION,
        "device": torch.cuda.get_device_name() if ON_GPU else "CPU (a toy model: the figures mean nothing)",
        "figures": {
            "micro_batch_seconds": seconds,
            "estimated_seconds": plan.time.stage_seconds[stage],
            "optimizer_seconds": metrics["perf/optimizer_time"],
            "model_tflops": tflops,
            "mfu": tflops / metrics["perf/peak_tflops"],
            "peak_tensors_gib": metrics["memory/actor_train_peak_gib"],
            "planned_tensors_gib": backward.tensors / GIB,
            "reserved_gib": metrics["memory/reserved_max_gib"],
            "planned_with_allowance_gib": backward.total / GIB,
            "gradient_norm": reports[-1].steps[0]["train/grad_norm"],
        },
        "received_bytes_per_step": received,
        "kernels": _slowest_kernels(lambda: trainer.train(1 + steps, [step])),
    }


def _replace_files_and_stages(config: Config, work: Workload) -> None:
    start_without_files(config, _random_weights)
    stream = [RankShape(config, work).own_tokens, 1, config.architecture.hidden_size]
    mock.patch.object(p2p_communication.P2PCommunicator, "_communicate_shapes", lambda *_: (stream, stream)).start()


def _random_weights(_source: Any, _architecture: Any, _table: Any, shards: Sequence[Shard]) -> None:
    torch.manual_seed(0)  # a reference model equals the actor
    for shard in shards:
        if shard.entry.parameter.endswith("A_log"):
            shard.matrix.uniform_(-7, 0)  # from long memories to short ones
        else:
            shard.matrix.normal_(mean=shard.entry.parameter.endswith("norm_weight"), std=0.02)


def _random_step(config: Config, work: Workload, micro_batches: int) -> TrainStep:
    """Full micro-batches of the longest samples, with every token but the first scored."""
    random, (whole, rest) = np.random.default_rng(0), divmod(work.micro_batch_tokens, work.context_len)
    samples = tuple(
        TrainSequence(
            random.integers(config.architecture.vocab_size, size=n, dtype=np.int32), np.ones(n - 1, bool), n - 1, 1.0
        )
        for n in [rest] * (rest > 1) + [work.context_len] * whole
    )
    scored = sum(sample.response_length for sample in samples)
    return TrainStep((MicroBatch(samples),) * micro_batches, len(samples) * micro_batches, scored * micro_batches)


def _model_flops(config: Config, stage: int, lengths: Sequence[int]) -> float:
    """This rank's share of one micro-batch, forward and backward."""
    model, parallel, layers = config.architecture, config.parallel, stage_stacks(config)[stage]
    products = sum(layer.token_flops for layer in layers) * sum(lengths)
    attention = sum(layer.pair_flops for layer in layers) * sum(map(causal_pairs, lengths))
    if stage == len(config.stage_layers) - 1:
        products += 2 * model.hidden_size * model.vocab_size * sum(n - 1 for n in lengths)
    flops = training_flops(products, attention, frozen=bool(config.lora.lora_rank))
    return flops / (parallel.tensor_model_parallel_size * parallel.context_parallel_size)


def _slowest_kernels(step: Callable[[], object]) -> list[dict[str, Any]]:
    activity = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activity.CUDA if ON_GPU else activity.CPU]) as profile:
        step()
    times = [
        ((each.self_device_time_total if ON_GPU else each.self_cpu_time_total) / 1e3, each.count, each.key[:100])
        for each in profile.key_averages()
    ]
    total = sum(ms for ms, _, _ in times)
    return [
        {"kernel": name, "launches": count, "ms": ms, "percent": 100 * ms / total}
        for ms, count, name in sorted(times, reverse=True)[:SLOWEST]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--size", choices=SIZES, default="27B", help="of Qwen3.5, without --hf-checkpoint")
    parser.add_argument("--stage", type=int, default=0, help="of the pipeline")
    parser.add_argument("--micro-batches", type=int, default=4 if ON_GPU else 2, help="per step")
    parser.add_argument("--steps", type=int, default=3 if ON_GPU else 1, help="timed, after one to warm up")
    parser.add_argument("--json", type=Path, help="receives the results")
    args, flags = parser.parse_known_args()
    torch.set_num_threads(1)  # as in a job
    with tempfile.TemporaryDirectory() as folder:
        toy = TOY | (TOY_EXPERTS if "-A" in args.size else TOY_MLP)
        shapes = qwen35_shapes(Path(folder), args.size, **({} if ON_GPU else toy))
        config = parse_config(["--hf-checkpoint", str(shapes), *JOB.split(), *flags], "plan")
        if not 0 <= args.stage < len(config.stage_layers):
            parser.error(f"--stage must be from 0 to {len(config.stage_layers) - 1}")
        results = measure(config, args.stage, args.micro_batches, args.steps) | {"stage": args.stage, "flags": flags}
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    figures = [{"figure": name.replace("_", " "), "value": value} for name, value in results["figures"].items()]
    print(f"One rank of {config.world_size}, on stage {args.stage}: {results['device']}\n")
    print(table(figures), table(results["kernels"]), sep="\n")


if __name__ == "__main__":
    main()
