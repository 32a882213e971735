"""`python -m benchmarks.skipping`: the tokens that dynamic sampling generates, with and without --skip-solved-after.

Half of the prompts are always solved. The real rollout code runs with a scripted generator, so tokens are counted.
"""

import contextlib
import random
import tempfile
from pathlib import Path

from harness.jobs import write_rows
from harness.models import tiny_checkpoint
from slimecp.config import parse_config
from slimecp.generation.rollouts import Rollouts
from slimecp.sample import Sample

ROLLOUTS, PROMPTS, RESPONSE_TOKENS = 100, 160, 50
FLAGS = f"""
    --device cpu --actor-num-gpus-per-node 1 --debug-train-only --num-rollout {ROLLOUTS} --label-key label
    --rollout-batch-size 16 --n-samples-per-prompt 8 --rollout-shuffle --over-sampling-batch-size 16 --partial-rollout
    --custom-generate-function-path benchmarks.skipping.generate
    --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
"""
generated: list[int] = []


async def generate(args, sample, sampling_params):
    sample.tokens, sample.response_length = [1] * (RESPONSE_TOKENS + 1), RESPONSE_TOKENS
    sample.reward, sample.status = int(random.Random(sample.index).random() < sample.label), Sample.Status.COMPLETED
    generated.append(RESPONSE_TOKENS)
    return sample


def tokens_per_batch(flags: str) -> float:
    generated.clear()
    with contextlib.closing(Rollouts(parse_config(f"{FLAGS} {flags}".split()))) as rollouts:
        rollouts.connect(None)
        for rollout_id in range(ROLLOUTS):
            rollouts.generate(rollout_id)
    return sum(generated) / ROLLOUTS


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"input": f"q{row}", "label": 1 if row % 2 else 0.5} for row in range(PROMPTS)]
        files = f"--prompt-data {write_rows(Path(folder, 'prompts.jsonl'), rows)}"
        files += f" --hf-checkpoint {tiny_checkpoint(Path(folder, 'model'), 'llama')}"
        plain, skipping = tokens_per_batch(files), tokens_per_batch(f"{files} --skip-solved-after 2")
    print(
        f"Tokens for each batch: {plain:,.0f} without skipping, {skipping:,.0f} with: {1 - skipping / plain:.0%} fewer"
    )


if __name__ == "__main__":
    from benchmarks import skipping  # the module whose generator the job imports

    skipping.main()
