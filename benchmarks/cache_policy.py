"""Step time with a garbage collection at every step, beside the default of one in ten.

Times are CPU seconds, the best of interleaved repeats. On a CPU there is no device cache to empty, so a GPU's cost of
allocating every buffer again is not in them.

Usage: python -m benchmarks.cache_policy
"""

import gc
import tempfile
import time

from harness.models import tiny_checkpoint
from harness.ranks import run_ranks
from harness.training import random_sequences, train_rollout, trainer_config
from slimecp.config import Config
from slimecp.trainer import Trainer

STEPS, REPEATS = 10, 3
# The interval, and whether the objects made at start-up are exempt from collection, as the trainer arranges.
POLICIES = {
    "default": (10, True),
    "--empty-cache-interval 1": (1, True),
    "every step, without gc.freeze()": (1, False),
}


def seconds_per_step(config: Config, frozen: bool) -> float:
    trainer, sequences = Trainer(config), random_sequences()
    if not frozen:
        gc.unfreeze()
    train_rollout(trainer, config, sequences)
    start = time.process_time()
    for _ in range(STEPS):
        train_rollout(trainer, config, sequences)
    return (time.process_time() - start) / STEPS


def main() -> None:
    best = dict.fromkeys(POLICIES, float("inf"))
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_checkpoint(folder, "qwen3_5_text")
        for _ in range(REPEATS):
            for name, (interval, frozen) in POLICIES.items():
                config = trainer_config(model, "--empty-cache-interval", interval, "--max-tokens-per-gpu", 512)
                best[name] = min(best[name], run_ranks(1, seconds_per_step, config, frozen)[0])
    for name, seconds in best.items():
        print(f"{name:<34}{1000 * seconds:7.1f} ms per step{seconds / best['default']:7.2f}x")


if __name__ == "__main__":
    main()
