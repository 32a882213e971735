"""SFT through the loop, with validation, a SIGTERM and a resume."""

import signal
import time

import pytest
from safetensors.numpy import load_file

from tests.end_to_end.jobs import TRAIN_ASYNC, run, series, started, write_rows

ROLLOUTS = 40


def command(folder, model):
    folder.mkdir(exist_ok=True)
    turns = [[("user", f"Say {row}"), ("assistant", f"It is {row}.")] for row in range(23)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns]
    write_rows(folder / "chats.jsonl", rows)
    flags = f"""
        --device cpu --hf-checkpoint {model} --actor-num-gpus-per-node 2 --context-parallel-size 2
        --prompt-data chats.jsonl --input-key messages --rollout-shuffle --num-rollout {ROLLOUTS}
        --rollout-batch-size 4 --global-batch-size 4 --use-dynamic-batch-size --max-tokens-per-gpu 128
        --rollout-function-path slime.rollout.sft_rollout.generate_rollout --debug-train-only --loss-mask-type qwen3_5
        --loss-type sft_loss --calculate-per-token-loss --disable-compute-advantages-and-returns
        --val-size 4 --eval-interval 10 --lr 1e-2 --lr-decay-style cosine
        --load run --save run --save-interval 1000 --save-hf trained
    """
    return folder, *TRAIN_ASYNC, *flags.split()


def interrupt_and_resume(folder, model):
    metrics = folder / "run/metrics.jsonl"
    with started(*command(folder, model)) as process:
        while process.poll() is None and len(series(metrics, "train/step")) < 3:
            time.sleep(0.02)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    stopped_at = int((folder / "run/latest_checkpointed_iteration.txt").read_text())
    assert stopped_at == series(metrics, "train/step")[-1] < ROLLOUTS - 1
    run(*command(folder, model))
    return metrics


def test_a_terminated_job_saves_and_goes_on_from_there(checkpoint, tmp_path):
    metrics = interrupt_and_resume(tmp_path, checkpoint("qwen3_5"))
    assert series(metrics, "train/step") == list(range(ROLLOUTS))
    losses = series(metrics, "eval/val_loss")
    assert losses[-1] < 0.75 * losses[0] < series(metrics, "train/loss")[0]


@pytest.mark.slow
def test_it_ends_exactly_where_an_uninterrupted_job_does(checkpoint, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    run(*command(whole, checkpoint("qwen3_5")))
    metrics = interrupt_and_resume(resumed, checkpoint("qwen3_5"))
    for name in ("train/loss", "train/lr-pg_0"):
        assert series(metrics, name) == series(whole / "run/metrics.jsonl", name)
    expected, weights = (load_file(folder / "trained/model.safetensors") for folder in (whole, resumed))
    assert all((weights[name] == expected[name]).all() for name in expected)
