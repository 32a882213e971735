"""Whole jobs and memory traces of Qwen3-MoE and RetNet.

python -m benchmarks.families engine    # a small Qwen3-MoE trains against SGLang: the log-prob gap
python -m benchmarks.families text      # a small RetNet learns Python's language reference from scratch
python -m benchmarks.families memory    # the launchers' jobs, planned and traced; nothing is run
"""

import argparse
import io
import math
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics

from harness.jobs import GAP, PLUGINS, TRAIN, run, series, write_rows
from harness.launchers import launcher_flags
from slimecp.config import parse_config
from slimecp.planner.estimate import GIB
from slimecp.planner.plan import make_plan


def run_quietly(folder: Path, *command: object) -> None:
    output = io.StringIO()
    try:
        with redirect_stdout(output):
            run(folder, *command)
    except AssertionError:
        sys.exit(output.getvalue())


def engine(folder: Path) -> None:
    from harness.models import tiny_checkpoint

    write_rows(folder / "prompts.jsonl", [{"input": f"Say {row}"} for row in range(20)])
    flags = f"""
        --device cpu --hf-checkpoint {tiny_checkpoint(folder / "model", "qwen3_moe")} --prompt-data prompts.jsonl
        --actor-num-gpus-per-node 2 --context-parallel-size 2 --expert-model-parallel-size 2 --rollout-num-gpus 1
        --num-rollout 3 --rollout-batch-size 2 --n-samples-per-prompt 4 --global-batch-size 8 --lr 1e-2
        --rollout-max-response-len 12 --group-rm --custom-rm-path {PLUGINS}.odd_share --use-kl-loss
        --freeze-params-name-list mlp.router --metrics-file metrics.jsonl
    """
    run_quietly(folder, *TRAIN, *flags.split())
    for name in (GAP, "train/kl_loss"):  # the second shows that the weights have moved
        print(name, *(f"{value:.1e}" for value in series(folder / "metrics.jsonl", name)))


def text(folder: Path) -> None:
    import torch

    from harness.models import load_reference
    from harness.retnet import write_config
    from slimecp.cli import main
    from slimecp.data.tokenizer import load_tokenizer

    parts = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    paragraphs = list(dict.fromkeys(part for part in parts if len(part) > 100))  # topics repeat each other
    held_out = [part for part in paragraphs[::10] if len(part.encode()) < 500]  # none of them is cut
    write_rows(folder / "train.jsonl", [{"text": part} for n, part in enumerate(paragraphs) if n % 10])
    write_rows(folder / "held_out.jsonl", [{"text": part} for part in held_out])
    shape = {"decoder_embed_dim": 64, "decoder_value_embed_dim": 128, "decoder_ffn_embed_dim": 128}
    main(["init", "--hf-checkpoint", str(write_config(folder / "config", **shape)), "--out", str(folder / "start")])
    flags = """
        --device cpu --hf-checkpoint start --actor-num-gpus-per-node 2 --context-parallel-size 2
        --prompt-data train.jsonl --val-data held_out.jsonl --input-key text --loss-type sft_loss --rollout-shuffle
        --calculate-per-token-loss --rollout-max-context-len 512 --use-dynamic-batch-size --max-tokens-per-gpu 2048
        --num-rollout 150 --rollout-batch-size 8 --global-batch-size 8 --eval-interval 30
        --lr 1e-2 --lr-decay-style cosine --lr-warmup-iters 10 --save run --save-interval 100 --save-hf trained
    """
    run_quietly(folder, *TRAIN, *flags.split())
    print(
        "validation loss, nats per byte:", *(f"{x:.4f}" for x in series(folder / "run/metrics.jsonl", "eval/val_loss"))
    )

    model, tokenizer, losses = load_reference(folder / "trained"), load_tokenizer(str(folder / "trained")), []
    for part in held_out:
        tokens = torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(part), tokenizer.eos_token_id])
        logits = model(tokens[None, :-1]).logits[0].detach()
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none"))
    print(f"the export, in torchscale: {torch.cat(losses).mean():.4f}")
    counts = Counter("".join(held_out).encode())
    entropy = -sum(count * math.log(count / counts.total()) for count in counts.values()) / counts.total()
    print(f"the least without context: {entropy:.4f}")


def memory(folder: Path) -> None:
    from benchmarks.memory_trace import trace_stage

    print(f"{'GiB per GPU':<28}{'phase':<16}{'traced':>8}{'planned':>9}{'in all':>8}")
    for launcher in ("run-retnet-3B.sh", "run-qwen3-30B-A3B.sh"):
        config = parse_config(launcher_flags(launcher, folder), "plan")
        plan = make_plan(config)
        traced = trace_stage(config, plan.work, 0)
        for phase, planned_phase in (("actor_train", "backward"), ("optimizer", "optimizer_step")):
            usage = plan.stages[0].phases[planned_phase]
            sizes = f"{traced[phase].peak / GIB:>8.1f}{usage.tensors / GIB:>9.1f}{usage.total / GIB:>8.1f}"
            print(f"{launcher:<28}{planned_phase:<16}{sizes}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = {"engine": engine, "text": text, "memory": memory}
    parser.add_argument("job", choices=jobs)
    job = jobs[parser.parse_args().job]
    with tempfile.TemporaryDirectory() as folder:
        job(Path(folder))


if __name__ == "__main__":
    main()
