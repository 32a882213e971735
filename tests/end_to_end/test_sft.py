"""SFT through the loop, with validation, a SIGTERM to all its processes and a resume."""

import signal
import time

import pytest
from safetensors.numpy import load_file

from harness.jobs import output_of, run, series, signal_all, started
from harness.recipes import SFT_ROLLOUTS, sft_command


def interrupt_and_resume(folder, model):
    metrics = folder / "run/metrics.jsonl"
    with started(*sft_command(folder, model)) as process:
        while process.poll() is None and len(series(metrics, "train/step")) < 3:
            time.sleep(0.02)
        signal_all(process, signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    stopped_at = int((folder / "run/latest_checkpointed_iteration.txt").read_text())
    assert stopped_at == series(metrics, "train/step")[-1] < SFT_ROLLOUTS - 1
    assert f"Saved {folder}/run/iter_{stopped_at:07d}" in output_of(folder)
    run(*sft_command(folder, model))
    return metrics


def test_a_terminated_job_saves_and_goes_on_from_there(checkpoint, tmp_path):
    metrics = interrupt_and_resume(tmp_path, checkpoint("qwen3_5"))
    assert series(metrics, "train/step") == list(range(SFT_ROLLOUTS))
    losses = series(metrics, "eval/val_loss")
    assert losses[-1] < 0.75 * losses[0] < series(metrics, "train/loss")[0]


@pytest.mark.slow
def test_it_ends_exactly_where_an_uninterrupted_job_does(checkpoint, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    run(*sft_command(whole, checkpoint("qwen3_5")))
    metrics = interrupt_and_resume(resumed, checkpoint("qwen3_5"))
    for name in ("train/loss", "train/lr-pg_0"):
        assert series(metrics, name) == series(whole / "run/metrics.jsonl", name)
    expected, weights = (load_file(folder / "trained/model.safetensors") for folder in (whole, resumed))
    assert all((weights[name] == expected[name]).all() for name in expected)
