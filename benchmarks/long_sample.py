"""A real training step on one 131,072-token sample, on this CPU, at CP8 beside CP1.

Usage: python -m benchmarks.long_sample
"""

import sys
import tempfile
from pathlib import Path

from harness.models import tiny_checkpoint
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.config import Config
from slimecp.trainer import Trainer

TOKENS = 131_072
# One small attention head keeps the quadratic part affordable. The GDN layers decay slowly, so states matter.
MODEL = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
SFT = ("--loss-type", "sft_loss", "--disable-compute-advantages-and-returns")
TOLERANCE = 1e-6


def step(config: Config) -> tuple[float, float, float]:
    report = train_rollout(Trainer(config), config, random_sequences(shapes=[(1, TOKENS - 1)]))
    metrics = report.steps[0]
    return metrics["train/loss"], metrics["train/grad_norm"], report.rollout["memory/actor_train_peak_gib"]


def main() -> int:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_checkpoint(Path(folder), "qwen3_5_text", **MODEL)
        print(f"One sample of {TOKENS:,} tokens, float32\n\nCP        loss  gradient norm  peak resident GiB per rank")
        for cp in (1, 8):
            flags = (*layout_flags(cp=cp), *SFT, "--max-tokens-per-gpu", TOKENS // cp)
            config = trainer_config(model, *flags, "--distributed-timeout-minutes", 60, batch=1)
            loss, norm, peak = results[cp] = run_ranks(cp, step, config, timeout=3600)[0]
            print(f"{cp:2}  {loss:10.7f}  {norm:13.7f}  {peak:26.2f}", flush=True)
    gaps = [abs(split / whole - 1) for whole, split in zip(results[1][:2], results[8][:2], strict=True)]
    print(f"\nRelative differences: loss {gaps[0]:.1e}, gradient norm {gaps[1]:.1e}")
    return int(not all(gap < TOLERANCE for gap in gaps))


if __name__ == "__main__":
    sys.exit(main())
