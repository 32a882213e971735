"""One whole GRPO step beside TRL's GRPOTrainer: same model, prompts, batch and lengths, one after the other.

    python -m benchmarks.whole_step [hybrid|smollm2] [--steps 4]      # needs `trl` and `accelerate`

A step is generation, reward, training and, for us, the weight sync. The first step of each warms up and is left out.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import models
from harness.jobs import series, write_rows
from slimecp.cpu.transformers import use_torch_kernels

PROMPTS_PER_STEP, GROUP, NEW_TOKENS = 4, 8, 64
PROMPTS = [f"Write a long story about the number {number}. Once upon a time" for number in range(64)]


def score(text: str) -> float:
    return text.count("e") / max(len(text), 1)


def run_ours(model: Path, steps: int, folder: Path) -> tuple[list[float], float]:
    (folder / "reward.py").write_text(
        "def score(args, sample):\n    return sample.response.count('e') / max(len(sample.response), 1)\n"
    )
    write_rows(folder / "prompts.jsonl", [{"input": prompt} for prompt in PROMPTS])
    flags = (
        f"--device cpu --hf-checkpoint {model} --actor-num-gpus-per-node 1 --prompt-data prompts.jsonl "
        f"--custom-rm-path reward.score --num-rollout {steps} --rollout-batch-size {PROMPTS_PER_STEP} "
        f"--n-samples-per-prompt {GROUP} --num-steps-per-rollout 1 --rollout-max-response-len {NEW_TOKENS} "
        "--use-dynamic-batch-size --max-tokens-per-gpu 1400 --lr 1e-6 --metrics-file metrics.jsonl"
    )
    subprocess.run([sys.executable, "-m", "slimecp", "train", *flags.split()], cwd=folder, check=True)
    metrics = folder / "metrics.jsonl"
    for phase in ("rollout", "data_preprocess", "actor_train", "optimizer", "update_weights"):
        print(f"  slimecp {phase}: {statistics.median(series(metrics, f'perf/{phase}_time')[1:]):.2f} s")
    return series(metrics, "perf/step_time"), statistics.fmean(series(metrics, "rollout/response_lengths"))


def run_trl(model: Path, steps: int, folder: Path) -> tuple[list[float], float]:
    use_torch_kernels()
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    options = GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=PROMPTS_PER_STEP * GROUP,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        max_steps=steps,
        shuffle_dataset=False,
        learning_rate=1e-6,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model=str(model),
        args=options,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        reward_funcs=lambda completions, **_: [score(text) for text in completions],
        callbacks=[Clock()],
    )
    trainer.train()
    lengths = [
        line["completions/mean_length"] for line in trainer.state.log_history if "completions/mean_length" in line
    ]
    return [end - start for start, end in itertools.pairwise(marks)], statistics.fmean(lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=["hybrid", "smollm2"], default="hybrid")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = models.small_hybrid(folder / "model") if options.model == "hybrid" else models.smollm2()
        results = {side: run(model, options.steps, folder) for side, run in (("slimecp", run_ours), ("TRL", run_trl))}
    medians = {side: statistics.median(seconds[1:]) for side, (seconds, _) in results.items()}
    for side, (seconds, length) in results.items():
        every = ", ".join(f"{each:.2f}" for each in seconds)
        print(f"{side}: {medians[side]:.2f} s per step ({every}), {length:.1f} tokens per response")
    print(f"TRL / slimecp: {medians['TRL'] / medians['slimecp']:.2f}x")


if __name__ == "__main__":
    main()
