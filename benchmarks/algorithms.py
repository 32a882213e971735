"""Trains the quickstart's model on its task with real engines, by distillation and by PPO.

    python -m benchmarks.algorithms megatron    # distillation, with the teacher in the trainer
    python -m benchmarks.algorithms sglang      # distillation, with the teacher in a server of its own
    python -m benchmarks.algorithms ppo         # PPO; then its second half again, from the checkpoint between the two

The teacher is the student after supervised training on the right answers. The student sees no reward, only the teacher.
Flags after the name go to the job.
"""

import argparse
import random
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file

from harness.jobs import TRAIN, run, series
from harness.models import load_reference
from slimecp.cli.quickstart.job import write_inputs
from slimecp.cli.quickstart.model import byte_tokenizer
from slimecp.cli.quickstart.task import split_prompts
from slimecp.config import parse_config
from slimecp.engine.host import EngineHost
from slimecp.engine.server import EngineNode, ManagedEngine
from slimecp.system.network import LOOPBACK
from slimecp.weights.checkpoint_folder import LATEST_FILE

_COMMON = """
    --device cpu --actor-num-gpus-per-node 2 --context-parallel-size 2 --rollout-num-gpus 1
    --input-key prompt --label-key label --rollout-shuffle --rm-type f1 --rollout-skip-special-tokens
    --rollout-batch-size 128 --n-samples-per-prompt 1 --num-steps-per-rollout 2 --rollout-max-response-len 2
    --lr 2e-3 --lr-decay-style linear --min-lr 5e-4 --adam-beta2 0.98 --weight-decay 0
    --use-dynamic-batch-size --max-tokens-per-gpu 1023 --eval-interval 1000 --eval-temperature 0
"""
_PPO = """
    --advantage-estimator ppo --critic-lr 2e-3 --num-critic-only-steps 2 --lambd 0.95 --normalize-advantages
    --rollout-batch-size 256 --entropy-coef 0.05 --eps-clip-high 0.28 --num-rollout 40 --save-interval 20
"""
_MODULE = "slime.rollout.on_policy_distillation"


def job_flags(folder: Path, name: str) -> list[str]:
    return [
        *_COMMON.split(),
        *("--hf-checkpoint", f"{folder}/model", "--prompt-data", f"{folder}/train.jsonl"),
        *("--eval-prompt-data", "held_out", f"{folder}/held_out.jsonl", "--save", f"{folder}/{name}"),
    ]


def write_teacher(student: Path, teacher: Path) -> None:
    model, tokenizer, draw = load_reference(student).train(), byte_tokenizer(), random.Random(0)
    prompts, optimizer = split_prompts()[0], torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(100):
        texts = [prompt + prompt[0] + tokenizer.eos_token for prompt in draw.sample(prompts, 32)]
        tokens = torch.tensor(tokenizer(texts)["input_ids"])
        logits = model(input_ids=tokens, use_cache=False, chunk_size=tokens.shape[1]).logits[:, -3:-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, -2:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(shutil.copytree(student, teacher))


@contextmanager
def teacher_flags(kind: str, folder: Path) -> Iterator[list[str]]:
    if not (teacher := folder / "teacher").exists():
        write_teacher(folder / "model", teacher)
    if kind == "megatron":
        yield [
            "--opd-teacher-load",
            str(teacher),
            "--custom-reward-post-process-path",
            f"{_MODULE}.post_process_rewards",
        ]
        return
    config = parse_config([*job_flags(folder, kind), "--num-rollout", "1", "--hf-checkpoint", str(teacher)])
    server = ManagedEngine(0, config, [EngineNode(EngineHost(), LOOPBACK, gpus=(), threads=1)], folder / "logs", None)
    try:
        server.start()
        yield [
            *("--rm-url", f"{server.client.url}/generate", "--custom-rm-path", f"{_MODULE}.reward_func"),
            *("--custom-reward-post-process-path", f"{_MODULE}.post_process_rewards"),
        ]
    finally:
        server.stop()


def distil(kind: str, folder: Path, extra: Sequence[str]) -> str:
    with teacher_flags(kind, folder) as teacher:
        flags = ("--use-opd", "--opd-type", kind, "--num-rollout", 60, *teacher, *extra)
        run(folder, *TRAIN, *job_flags(folder, kind), *flags)
    metrics = folder / kind / "metrics.jsonl"
    kl, scores = series(metrics, "rollout/opd_reverse_kl"), series(metrics, "eval/held_out")
    assert set(series(metrics, "rollout/rewards")) == {0}
    return (
        f"reverse KL {kl[0]:.3f} in the first rollout and {fmean(kl[-3:]):.3f} in the last three of {len(kl)}; "
        f"held-out score {scores[0]:.3f} -> {scores[-1]:.3f}"
    )


def ppo(folder: Path, extra: Sequence[str]) -> str:
    """Engines do not sample the same twice, so the resumed job trains on the rollouts that the first one kept."""
    rollouts = f"{folder}/ppo/rollouts/{{rollout_id}}.pt"

    def train(name: str, *flags: object) -> dict[str, torch.Tensor]:
        run(folder, *TRAIN, *job_flags(folder, name), *_PPO.split(), "--save-hf", f"{name}/hf", *flags, *extra)
        return {
            key: value for file in folder.glob(f"{name}/hf/*.safetensors") for key, value in load_file(file).items()
        }

    whole = train("ppo", "--save-debug-rollout-data", rollouts)
    for suffix in ("", "_critic"):
        shutil.copytree(folder / f"ppo{suffix}/iter_0000019", folder / f"ppo_resumed{suffix}/iter_0000019")
    shutil.copytree(folder / "ppo/rollout", folder / "ppo_resumed/rollout")
    (folder / "ppo_resumed" / LATEST_FILE).write_text("19")
    resumed = train("ppo_resumed", "--load", folder / "ppo_resumed", "--load-debug-rollout-data", rollouts)

    first, second = (folder / name / "metrics.jsonl" for name in ("ppo", "ppo_resumed"))
    assert whole and all(torch.equal(whole[name], resumed[name]) for name in whole)
    for name in ("train/loss", "train/grad_norm", "train/critic-value_loss", "train/critic-grad_norm"):
        assert series(second, name) == series(first, name)[-40:], name
    scores, losses = series(first, "eval/held_out"), series(first, "train/critic-value_loss")
    return (
        f"held-out score {scores[0]:.3f} -> {scores[-1]:.3f}; value loss {losses[0]:.3f} -> {fmean(losses[-6:]):.3f}; "
        "the resumed job's losses, gradient norms and final weights are identical"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithm", choices=("megatron", "sglang", "ppo"))
    parser.add_argument("--keep", type=Path, help="work in this folder, and reuse the models in it")
    options, extra = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        if not (folder / "model").exists():
            write_inputs(folder)
        print(ppo(folder, extra) if options.algorithm == "ppo" else distil(options.algorithm, folder, extra))


if __name__ == "__main__":
    main()
