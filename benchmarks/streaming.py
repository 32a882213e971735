"""Rollouts per minute on real SGLang when a tool call is slow for a few samples, synchronous and fully asynchronous.

    python -m benchmarks.streaming [--rollouts 15] [--tool-seconds 10] [--staleness 4]

Each sample is two turns of a tiny hybrid with a tool call between them. A job's time is the sum of its steps, the
first one included; starting the workers is left out.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.jobs import PLUGINS, TRAIN, TRAIN_ASYNC, run, series, write_rows
from harness.models import tiny_checkpoint

_FLAGS = f"""
    --device cpu --actor-num-gpus-per-node 1 --rollout-num-gpus 1
    --prompt-data prompts.jsonl --metrics-file metrics.jsonl
    --rollout-batch-size 16 --n-samples-per-prompt 4 --num-steps-per-rollout 1 --rollout-max-response-len 8
    --custom-config-path tool.yaml --custom-generate-function-path {PLUGINS}.call_a_tool
    --group-rm --custom-rm-path {PLUGINS}.odd_share --rollout-sample-filter-path {PLUGINS}.record_samples
    --use-rollout-logprobs --lr 1e-4 --use-dynamic-batch-size --max-tokens-per-gpu 2048
"""


@dataclass(frozen=True)
class Result:
    rollouts_per_minute: float
    staleness: int
    slow_share: float
    mixed_share: float

    def __str__(self) -> str:
        return f"{self.rollouts_per_minute:.1f} | {self.staleness} | {self.slow_share:.1%} | {self.mixed_share:.1%}"


def measure(folder: Path, command: tuple, options: argparse.Namespace, *flags: object) -> Result:
    folder.mkdir()
    write_rows(folder / "prompts.jsonl", [{"input": f"task {row}"} for row in range(1000)])
    (folder / "tool.yaml").write_text(f"slow_share: {options.slow_share}\ntool_seconds: {options.tool_seconds}\n")
    run(folder, *command, *_FLAGS.split(), "--num-rollout", options.rollouts, *flags)
    rate = 60 * options.rollouts / sum(series(folder / "metrics.jsonl", "perf/step_time"))

    rollouts = [json.loads(line) for line in (folder / "samples_seen.jsonl").read_text().splitlines()]
    samples = [sample for rollout in rollouts for sample in rollout]
    assert len({sample["index"] for sample in samples}) == len(samples), "a sample was trained on twice"
    # By the engine's own labels: rollout i trains the weights that it served as version i + 1.
    staleness = max(i + 1 - min(each["versions"]) for i, rollout in enumerate(rollouts) for each in rollout)
    slow = sum(sample["tool_seconds"] > 0 for sample in samples) / len(samples)
    mixed = sum(len(set(sample["versions"])) > 1 for sample in samples) / len(samples)
    return Result(rate, staleness, slow, mixed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=15)
    parser.add_argument("--tool-seconds", type=float, default=10)
    parser.add_argument("--slow-share", type=float, default=0.05)
    parser.add_argument("--staleness", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = "--hf-checkpoint", tiny_checkpoint(scratch / "model", "qwen3_5")
        streaming = "--fully-async", "--max-weight-staleness", options.staleness
        fast = measure(scratch / "fully-async", TRAIN_ASYNC, options, *model, *streaming)
        slow = measure(scratch / "synchronous", TRAIN, options, *model)
    print("| Mode | Rollouts a minute | Most staleness | Slow samples trained | Samples of several versions |")
    print(f"|---|---|---|---|---|\n| Synchronous | {slow} |\n| Fully asynchronous | {fast} |")
    print(f"\nSpeed-up: {fast.rollouts_per_minute / slow.rollouts_per_minute:.2f}x")


if __name__ == "__main__":
    main()
