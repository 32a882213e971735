"""One job of train.py for a small model of any family, against a real SGLang engine, at TP2 x CP2 (and EP2).

python -m benchmarks.family_job deepseek_v3                    # any name in `harness.models.SHAPES`
python -m benchmarks.family_job deepseek_v3 --shape '{"q_lora_rank": null}'
python -m benchmarks.family_job deepseek_v3 --fp8              # with the sizes in `harness.fp8.FP8_SHAPES`

Its first update is compared with transformers' on the same samples. Its last rollout follows two syncs of trained
weights, and gives the log-prob gap. Experts replay the engine's routing. Other flags go to train.py.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.families import run_quietly
from harness import oracle
from harness.fp8 import FP8_SHAPES
from harness.jobs import GAP, PLUGINS, TRAIN, series, write_rows
from harness.models import SHAPES, load_reference, tiny_checkpoint
from harness.training import layout_flags
from slimecp.batch import TrainSequence
from slimecp.blocks import Moe
from slimecp.config.architecture import read_architecture

GROUPS, SAMPLES, LARGEST_GAP = 2, 4, 1e-3


def run_job(folder: Path, model: Path, fp8: bool, more: list[str]) -> None:
    write_rows(folder / "prompts.jsonl", [{"input": f"{row}: " + "say something " * (2 + row)} for row in range(6)])
    has_experts = read_architecture(model).find(Moe) is not None
    # An FP8 job compares no update, so two ranks will do. It computes with the engine's rounded weights.
    layout = layout_flags(tp=1 if fp8 else 2, cp=2, ep=1 + has_experts, sp=not fp8)
    flags = f"""
        --device cpu --hf-checkpoint {model} --prompt-data prompts.jsonl --rollout-num-gpus 1 --num-rollout 3
        --rollout-batch-size {GROUPS} --n-samples-per-prompt {SAMPLES} --global-batch-size {GROUPS * SAMPLES}
        --rollout-max-response-len 12 --group-rm --custom-rm-path {PLUGINS}.odd_share --recompute-granularity full
        --save run --save-interval 1 --save-hf out/{{rollout_id}} --save-debug-rollout-data samples/{{rollout_id}}.pt
        {"--use-rollout-routing-replay" * has_experts} {"--sglang-quantization fp8 --quantization-aware" * fp8}
    """
    run_quietly(folder, *TRAIN, *oracle.FLAGS, *layout, *flags.split(), *more)


def first_sequences(folder: Path) -> list[TrainSequence]:
    """With their advantages as rewards."""
    samples = sorted(torch.load(folder / "samples/0.pt")["samples"], key=lambda sample: sample["index"])
    rewards = np.reshape([sample["reward"] for sample in samples], (GROUPS, SAMPLES))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    return [
        TrainSequence(np.int32(sample["tokens"]), np.ones(length, bool), length, reward=float(advantage), index=index)
        for index, (sample, advantage) in enumerate(zip(samples, advantages.flat, strict=True))
        for length in [sample["response_length"]]
    ]


def compare_update(folder: Path, model: Path) -> None:
    expected = oracle.grpo(model, model, [first_sequences(folder)])
    before, after = (oracle.text_weights(load_reference(each)) for each in (model, folder / "out/0"))
    changes = {name: (expected.weights[name] - start).abs().max() for name, start in before.items()}
    error = max((after[name] - expected.weights[name]).abs().max() / size for name, size in changes.items() if size)
    norm = series(folder / "run/metrics.jsonl", "train/grad_norm")[0]
    print(f"gradient norm {norm:.6f}, and in transformers {expected.grad_norms[0]:.6f}")
    print(f"the largest error of a tensor's change: {error:.1e} of that change")
    oracle.assert_same_change(before, after, expected.weights)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("family", choices=SHAPES)
    parser.add_argument("--shape", type=json.loads, default={}, help="changes to its config.json")
    parser.add_argument("--fp8", action="store_true", help="engines with FP8 weights")
    parser.add_argument("--mtp", action="store_true", help="give the checkpoint an MTP head")
    parser.add_argument("--keep", type=Path, help="an empty folder to run in, whose files stay")
    options, more = parser.parse_known_args()
    shape = (FP8_SHAPES[options.family] if options.fp8 else {}) | options.shape
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        model = tiny_checkpoint(folder / "model", options.family, mtp=options.mtp, **shape)
        run_job(folder, model, options.fp8, more)
        gaps, moved = (series(folder / "run/metrics.jsonl", name) for name in (GAP, "train/kl_loss"))
        print(f"{options.family}: log-prob gap by rollout", *(f"{gap:.1e}" for gap in gaps))
        print("KL from the first weights", *(f"{value:.1e}" for value in moved))
        if not options.fp8:
            compare_update(folder, model)
        assert len(gaps) == 3 and max(gaps) < LARGEST_GAP < moved[-1]


if __name__ == "__main__":
    main()
