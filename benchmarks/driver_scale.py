"""From finished samples to micro-batches on the trainer, at the reference job's size: 1,024 samples of 128K tokens.

    python -m benchmarks.driver_scale

Times conversion, packing, `ray.put`, and one actor's receipt of the share with the tensors that a trainer rank makes
of it. Memory is the driver's growth plus the object store's copy, beyond the samples themselves. The first
rollout of a size pays for touching new memory, which the later ones reuse.
"""

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
import ray

from harness.shapes import qwen35_shapes
from slimecp.batch import TrainStep
from slimecp.cluster.session import ray_session
from slimecp.config import parse_config
from slimecp.losses.responses import Response
from slimecp.packing import pack_rollout, to_sequences
from slimecp.sample import Sample

PROMPT, RESPONSE, GROUP = 3072, 128_000, 8
ROLLOUTS = 6


class Rank:
    def receive(self, steps: Sequence[TrainStep]) -> tuple[int, int]:
        before = _private_bytes()
        batches = (batch for step in steps for batch in step.micro_batches)
        responses = [Response.of(sequence) for batch in batches for sequence in batch.sequences]
        return len(responses), _private_bytes() - before


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def make_samples(count: int) -> list[Sample]:
    """Python lists, as plugins give them. Each has its own; the numbers in them come from 16 sets, to save memory."""
    random = np.random.default_rng(0)
    tokens = [random.integers(248_320, size=PROMPT + RESPONSE).tolist() for _ in range(16)]
    log_probs = [(-random.random(RESPONSE)).tolist() for _ in range(16)]
    return [
        Sample(
            index=index,
            group_index=index // GROUP,
            tokens=list(tokens[index % 16]),
            response_length=RESPONSE,
            loss_mask=[1] * RESPONSE,
            rollout_log_probs=list(log_probs[index % 16]),
            reward=float(random.random()),
        )
        for index in range(count)
    ]


def measure(count: int, model: Path, rank: "ray.actor.ActorHandle") -> float:
    flags = (
        f"--hf-checkpoint {model} --actor-num-nodes 8 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 "
        f"--context-parallel-size 8 --rollout-batch-size {count // GROUP} --n-samples-per-prompt {GROUP} "
        f"--global-batch-size {count} --balance-data"
    )
    config, samples = parse_config(flags.split(), purpose="plan"), make_samples(count)
    before, marks = psutil.Process().memory_info().rss, [time.perf_counter()]
    sequences = to_sequences(samples, config)
    marks.append(time.perf_counter())
    (share,) = pack_rollout(sequences, config)
    marks.append(time.perf_counter())
    received, rank_bytes = ray.get(rank.receive.remote(ray.put(share)))
    marks.append(time.perf_counter())
    assert received == count
    convert, pack, hand_off = np.diff(marks)
    growth = (psutil.Process().memory_info().rss - before) / 2**30
    print(
        f"{count:5} samples: convert {convert:.2f} s, pack {pack:.2f} s, hand-off {hand_off:.2f} s, "
        f"total {marks[-1] - marks[0]:.2f} s; driver and store +{growth:.2f} GiB, "
        f"each rank +{rank_bytes / 2**30:.2f} GiB"
    )
    return marks[-1] - marks[0]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ray_session():
        model = qwen35_shapes(Path(folder), "27B")
        rank = ray.remote(num_cpus=0)(Rank).remote()
        ray.get(rank.receive.remote(()))
        small, large = ([measure(count, model, rank) for _ in range(ROLLOUTS)] for count in (104, 1024))
    for name, rollouts in (("First rollout", slice(1)), ("Median of the later ones", slice(1, None))):
        few, many = statistics.median(small[rollouts]), statistics.median(large[rollouts])
        print(f"{name}: {few:.2f} s and {many:.2f} s, so 9.8x the samples took {many / few:.1f}x the time")


if __name__ == "__main__":
    main()
