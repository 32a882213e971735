"""The trainer alone beside transformers plus AdamW: one policy-gradient step on one sample of 8,192 tokens.

    python -m benchmarks.trainer_step

Each side runs in a process of its own, with all the cores. Peak memory is the whole process's, imports included.
"""

import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

TOKENS, PROMPT, STEPS = 8192, 64, 4
SAMPLE = np.random.default_rng(0).integers(49_152, size=TOKENS, dtype=np.int32)

Step = Callable[[], tuple[float, float]]  # returns the gradient norm and the peak resident GiB


def ours(model: Path) -> Step:
    from harness.training import train_rollout, trainer_config
    from slimecp.batch import TrainSequence
    from slimecp.trainer import Trainer

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    config = trainer_config(model, "--max-tokens-per-gpu", TOKENS, batch=1)
    trainer = Trainer(config)
    sequence = TrainSequence(SAMPLE, np.ones(TOKENS - PROMPT, np.bool_), TOKENS - PROMPT, reward=1.0)

    def step() -> tuple[float, float]:
        report = train_rollout(trainer, config, [sequence])
        # The trainer restarts the kernel's high-water mark at each phase, and reports it.
        peak = max(value for name, value in report.rollout.items() if name.endswith("_peak_gib"))
        return report.steps[0]["train/grad_norm"], peak

    return step


def peer(model: Path) -> Step:
    from harness.models import load_reference

    network = load_reference(model).train()
    network.set_attn_implementation("sdpa")
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-6, fused=True)
    tokens = torch.tensor(SAMPLE).long()[None]
    labels = tokens.clone()
    labels[:, :PROMPT] = -100

    def step() -> tuple[float, float]:
        # On-policy and with an advantage of 1, GRPO has the gradient of this loss. No entropy is computed here.
        network(input_ids=tokens, labels=labels, use_cache=False).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm.item(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    return step


def measure(build: Callable[[Path], Step], model: Path) -> tuple[float, float, float, float]:
    step = build(model)
    at_rest, seconds, results = psutil.Process().memory_info().rss / 2**30, [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        results.append(step())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), max(peak for _, peak in results), at_rest, results[0][0]


def main() -> None:
    from benchmarks.models import small_hybrid

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        model = small_hybrid(Path(folder))
        for name, build in (("slimecp", ours), ("transformers", peer)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[name] = seconds, peak, at_rest, norm = pool.submit(measure, build, model).result()
            print(f"{name}: {seconds:.2f} s, peak {peak:.2f} GiB ({at_rest:.2f} at rest), gradient norm {norm:.5f}")
    mine, theirs = results.values()
    print(f"{theirs[0] / mine[0]:.2f}x as fast, with {mine[1] / theirs[1]:.2f}x the peak memory")


if __name__ == "__main__":
    main()
