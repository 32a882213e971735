"""Seconds of a weight sync in a real job on a CPU, for models of many small tensors, beside another checkout's.

Usage: python -m benchmarks.weight_sync_time [--baseline CHECKOUT] [--model experts|deep] [FLAGS]

The checkouts' jobs run one after the other. Each figure is the median `perf/update_weights_time` of a job's syncs.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.models import tiny_checkpoint

MODELS = {
    "experts": ("qwen3_5_moe", {"num_experts": 128, "num_hidden_layers": 8}),
    "deep": ("qwen3_5_text", {"num_hidden_layers": 48}),
}
JOB = """
    --device cpu --actor-num-gpus-per-node 2 --tensor-model-parallel-size 2 --rollout-num-gpus 1 --rm-type random
    --num-rollout 7 --rollout-batch-size 1 --n-samples-per-prompt 2 --global-batch-size 2 --rollout-max-response-len 2
"""


def sync_seconds(checkout: Path, folder: Path, flags: list[str]) -> list[float]:
    metrics = Path(tempfile.mkdtemp(dir=folder), "metrics.jsonl")
    own_python = checkout / ".venv/bin/python"
    paths = ["--hf-checkpoint", folder / "model", "--prompt-data", folder / "prompts.jsonl", "--metrics-file", metrics]
    command = [own_python if own_python.exists() else sys.executable, checkout / "train.py", *JOB.split(), *paths]
    job = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"The job of {checkout} failed:\n{job.stderr[-3000:]}")
    records = map(json.loads, metrics.read_text().splitlines())
    return [record["perf/update_weights_time"] for record in records if "perf/update_weights_time" in record]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--model", choices=MODELS, default="experts")
    arguments, flags = parser.parse_known_args()
    family, sizes = MODELS[arguments.model]
    medians = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tiny_checkpoint(folder / "model", family, **sizes)
        (folder / "prompts.jsonl").write_text('{"input": "1+1"}\n')
        for checkout in filter(None, (Path(__file__).parents[1], arguments.baseline)):
            seconds = sync_seconds(checkout.resolve(), folder, flags)
            medians.append(statistics.median(seconds))
            print(f"{checkout}: {medians[-1]:.3f} s, from {min(seconds):.3f} to {max(seconds):.3f}", flush=True)
    if arguments.baseline:
        print(f"{medians[1] / medians[0]:.1f}x as fast as the baseline")


if __name__ == "__main__":
    main()
