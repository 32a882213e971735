"""Promises of the manual that only some combination of flags reaches."""

from pathlib import Path

import pytest

from harness.jobs import series, write_rows
from harness.local_job import run_locally
from harness.scripted_engine import Reply
from slimecp.cli import train
from slimecp.config import parse_config
from slimecp.errors import UsageError
from slimecp.generation.metrics import sample_metrics
from slimecp.sample import Sample, SpecInfo

SFT = "--loss-type sft_loss --rollout-function-path slime.rollout.sft_rollout.generate_rollout"
HOOKS = """
def note(text):
    with open("calls.txt", "a") as file:
        print(text, file=file)

def at_start(args):
    note("start")

def before_scoring(args, model, store_prefix):
    note(f"{store_prefix}scores")
"""


@pytest.fixture
def usual(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "prompts.jsonl", [{"input": f"prompt {row}", "label": "1"} for row in range(2)])
    return (
        f"--hf-checkpoint {checkpoint('llama')} --device cpu --actor-num-gpus-per-node 1 --prompt-data prompts.jsonl "
        "--label-key label --num-rollout 1 --rollout-batch-size 2 --n-samples-per-prompt 2 --num-steps-per-rollout 1 "
        "--rollout-max-response-len 16 --metrics-file metrics.jsonl"
    )


@pytest.mark.slow
def test_the_entropy_is_logged_beside_the_engines_log_probs_and_each_pass_calls_its_hook(usual, checkpoint):
    Path("hooks.py").write_text(HOOKS)
    flags = f"""
        --rm-type random --use-rollout-entropy --use-rollout-logprobs --use-kl-loss
        --use-opd --opd-type megatron --opd-teacher-load {checkpoint("llama")}
        --custom-megatron-init-path hooks.at_start --custom-megatron-before-log-prob-hook-path hooks.before_scoring
    """
    run_locally(usual + flags, script=lambda *_: Reply("so"))
    (entropy,) = series(Path("metrics.jsonl"), "rollout/entropy")
    assert [entropy] == pytest.approx(series(Path("metrics.jsonl"), "train/entropy_loss"), rel=1e-5)
    assert Path("calls.txt").read_text().split() == ["start", "teacher_scores", "ref_scores", "scores"]


def test_a_job_that_only_evaluates_needs_no_interval_and_checks_its_sets(usual):
    flags = f"{usual} --rm-type math --num-rollout 0 --eval-prompt-data held".split()
    assert not [notice for notice in parse_config([*flags, "prompts.jsonl"]).notices if "No effect" in notice]
    with pytest.raises(UsageError, match=r"missing.jsonl: no such file"):
        parse_config([*flags, "missing.jsonl"])


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("--debug-train-only --dynamic-sampling-filter-path my.filter", "--dynamic-sampling-filter-path"),
        ("--debug-train-only --entropy-coef 0.1", "--entropy-coef"),
        ("--eval-interval 1 --eval-prompt-data held prompts.jsonl", "--eval-prompt-data"),
    ],
)
def test_what_supervised_training_leaves_out_is_reported(usual, flags, ignored):
    notices = parse_config(f"{usual} {SFT} {flags}".split()).notices
    assert [notice.partition("): ")[2] for notice in notices if notice.startswith("No effect")] == [ignored]


def test_engines_that_generate_during_training_cannot_give_up_their_memory(usual):
    with pytest.raises(UsageError, match="remove --offload"):
        train.main(f"{usual} --rm-type math --offload".split(), asynchronous=True)


def test_siblings_without_drafts_do_not_lower_the_accept_length():
    counted = Sample(spec_info=SpecInfo(6, 12, spec_verify_ct=4, completion_token_num=10))
    metrics = sample_metrics([counted, Sample()])
    assert (metrics["spec_accept_length"], metrics["spec_accept_rate"]) == (2.5, 0.5)
