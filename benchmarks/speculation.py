"""Three live jobs on real SGLang: plain decoding, a frozen MTP head as the draft, and a head that is trained.

    python -m benchmarks.speculation [--rollouts 12]

A tiny hybrid answers `k=` with 96 letters. After its warm start it mostly recites the alphabet, `lmno...`, which is all
that the head has seen. RL rewards its rarer answer, capitals in reverse: `KJIH...`. Such text is far easier to draft
than a real model's. Exits with 1 unless, over the last three rollouts, the trained head needs at most 0.4 passes of the
policy for each token and 20% fewer than the frozen one, and engine and trainer always agree within 1e-3.
"""

import argparse
import random
import string
import sys
import tempfile
from functools import cache
from pathlib import Path

import psutil

from benchmarks.tables import table
from harness.jobs import GAP, TRAIN, run, series, write_rows

TOKENS, LETTERS = 96, string.ascii_lowercase
REWARDED_SHARE = 0.2  # of the policy's warm start
FLAGS = f"""
    --device cpu --actor-num-gpus-per-node 1 --rollout-num-gpus 1 --input-key prompt --label-key label --rollout-shuffle
    --custom-rm-path benchmarks.speculation.reward --reward-key right --metrics-file metrics.jsonl
    --rollout-batch-size 4 --n-samples-per-prompt 8 --num-steps-per-rollout 4 --rollout-max-response-len {TOKENS}
    --lr 1e-3 --adam-beta2 0.98 --weight-decay 0
"""
SPECULATION = """
    --sglang-speculative-algorithm EAGLE --sglang-speculative-num-steps 3 --sglang-speculative-eagle-topk 1
    --sglang-speculative-num-draft-tokens 4
"""
JOBS = {"None": "", "Frozen": SPECULATION, "Trained": f"{SPECULATION} --mtp-num-layers 1 --enable-mtp-training"}


def answer(letter, rewarded, length=TOKENS):
    start = LETTERS.index(letter)
    if rewarded:
        return "".join(LETTERS[(start - place) % len(LETTERS)] for place in range(length)).upper()
    return "".join(LETTERS[(start + 1 + place) % len(LETTERS)] for place in range(length))


@cache
def _scheduler():
    return next(each for each in psutil.Process().children(recursive=True) if each.name().startswith("sglang::sched"))


async def reward(args, sample):
    """The counts come back as metrics. The prefill is a pass too."""
    verifying = sample.spec_info.spec_verify_ct
    return {
        "right": float(sample.response[:8] == sample.label[:8]),
        "tokens": sample.response_length,
        "passes": 1 + verifying if verifying else sample.response_length,
        "engine_seconds": sum(_scheduler().cpu_times()[:2]),
    }


def write_model(folder):
    import torch
    from safetensors.torch import load_file, save_file

    from harness.draft_oracle import Draft
    from slimecp.cli.quickstart.job import SHAPES
    from slimecp.cli.quickstart.model import add_mtp_head, byte_tokenizer, write_checkpoint
    from slimecp.cli.quickstart.warm_start import train_on

    draw, tokenizer = random.Random(0), byte_tokenizer()

    def examples(count, length, rewarded_share):
        letters = draw.choices(LETTERS, k=count)
        texts = [f"{letter}={answer(letter, draw.random() < rewarded_share, length)}" for letter in letters]
        tokens = torch.tensor(tokenizer(texts)["input_ids"])
        return tokens, tokens.masked_fill(torch.arange(tokens.shape[1]) < 2, -100)

    def next_batch():
        return examples(4, TOKENS, 0.5) if draw.random() < 0.1 else examples(32, 6, REWARDED_SHARE)

    write_checkpoint(folder, "qwen3_5", SHAPES, prepare=lambda model: train_on(model, next_batch, 300))
    add_mtp_head(folder)
    draft, (tokens, _) = Draft(folder), examples(64, 30, 0)
    states, optimizer = draft.policy_states(tokens), torch.optim.AdamW(draft.parameters(), 1e-3)
    for _ in range(80):
        rows = torch.randint(len(tokens), (8,))
        _, logits = draft(tokens[rows, 1:-1], states[rows, :-2])
        torch.nn.functional.cross_entropy(logits[:, 1:].mT, tokens[rows, 3:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in (load_file(path) | draft.state_dict()).items()}
    save_file(tensors, path, {"format": "pt"})


def measure(folder, flags):
    folder.mkdir()
    run(folder, *TRAIN, *flags.split())
    metrics = folder / "metrics.jsonl"
    right, tokens, passes = (series(metrics, f"rollout/reward/{name}") for name in ("right", "tokens", "passes"))
    engine = series(metrics, "rollout/reward/engine_seconds")  # since its start, so with the syncs
    print("Passes for each token:", *(f"{used / made:.2f}" for used, made in zip(passes, tokens, strict=True)))
    return {
        "First reward": right[0],
        "Last reward": right[-1],
        "Least mean length": min(tokens),
        "First passes a token": passes[0] / tokens[0],
        "Last passes a token": sum(passes[-3:]) / sum(tokens[-3:]),
        "Generation, s": sum(series(metrics, "perf/rollout_time")[-3:]) / 3,
        "Engine's CPU, s": (engine[-1] - engine[-4]) / 3,
        "Training, s": sum(series(metrics, "perf/actor_train_time")[-3:]) / 3,
        "Largest gap": max(series(metrics, GAP)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model")
        rows = [{"prompt": f"{letter}=", "label": answer(letter, rewarded=True)} for letter in LETTERS]
        flags = f"{FLAGS} --hf-checkpoint {folder / 'model'} --prompt-data {write_rows(folder / 'rows.jsonl', rows)}"
        flags += f" --num-rollout {options.rollouts}"
        figures = {draft: measure(folder / draft, f"{flags} {JOBS[draft]}") for draft in reversed(JOBS)}
    print(table([{"Draft": draft} | figures[draft] for draft in JOBS]))
    frozen, trained = (figures[draft]["Last passes a token"] for draft in ("Frozen", "Trained"))
    sound = all(job["Largest gap"] < 1e-3 and job["Least mean length"] >= 64 for job in figures.values())
    sys.exit(not (sound and trained <= min(0.4, 0.8 * frozen)))


if __name__ == "__main__":
    main()
