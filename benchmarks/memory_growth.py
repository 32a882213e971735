"""A real worker's peak resident memory at 1K and 16K tokens, with entropy and a reference model on.

Usage: python -m benchmarks.memory_growth
"""

import tempfile
from pathlib import Path

from harness.models import tiny_checkpoint
from harness.ranks import run_ranks
from harness.training import random_sequences, train_rollout, trainer_config
from slimecp.config import Config
from slimecp.planner.estimate import GIB
from slimecp.trainer import Trainer

SHORT, LONG, VOCABULARY = 1024, 16_384, 32_768
MODEL = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FLAGS = ("--entropy-coef", 0.01, "--use-kl-loss", "--kl-loss-coef", 0.01, "--max-tokens-per-gpu", LONG)
LOGITS_GIB = 4 * LONG * VOCABULARY / GIB


def peaks(model: Path) -> list[float]:
    """GiB, at the short length and then at the long one."""
    config = trainer_config(model, *FLAGS, batch=1)
    return [run_ranks(1, _peak, config, tokens)[0] for tokens in (SHORT, LONG)]


def _peak(config: Config, tokens: int) -> float:
    (sequence,) = random_sequences(shapes=[(1, tokens - 1)], vocab_size=VOCABULARY)
    sequence.loss_mask[:] = True
    metrics = train_rollout(Trainer(config), config, [sequence]).rollout
    return max(metrics[f"memory/{phase}_peak_gib"] for phase in ("ref_log_probs", "actor_train", "optimizer"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        short, long = peaks(tiny_checkpoint(folder, "qwen3_5_text", **MODEL))
    print(f"Peak resident memory: {short:.3f} GiB at {SHORT:,} tokens, {long:.3f} GiB at {LONG:,}")
    print(f"It grows by {(long - short) / LOGITS_GIB:.1%} of one float32 copy of the logits ({LOGITS_GIB:g} GiB)")
