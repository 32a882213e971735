"""--ci-test, saved gradient norms, --deterministic-mode, --reset-optimizer-states and the Megatron hooks."""

import pytest
import torch

from harness.models import tiny_checkpoint
from harness.ranks import run_ranks
from harness.training import random_sequences, train_rollout, trainer_config
from slimecp.batch import TrainReport
from slimecp.errors import JobError
from slimecp.plugins.trainer_hooks import load_trainer_hooks
from slimecp.trainer import Trainer
from slimecp.trainer.self_checks import check_report

GAP = "train/train_rollout_logprob_abs_diff"
CALLS = []


def at_start(args):
    CALLS.append(("start", args.lr))


def before_scoring(args, model, store_prefix):
    CALLS.append(("score", store_prefix, len(model)))


def before_step(args, rollout_id, step_id, model, optimizer, scheduler):
    CALLS.append(("step", rollout_id, step_id, scheduler.num_steps, len(optimizer.param_groups) > 0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_5_moe")


@pytest.mark.parametrize(
    ("rollout", "step", "flags", "message"),
    [
        ({"rollout/log_probs": -0.3, "rollout/ref_log_probs": -0.3, "rollout/entropy": 0.4}, {GAP: 0.09}, "", None),
        ({"rollout/log_probs": -5.0}, {}, "", "rollout/log_probs is -5, not between -1 and 0"),
        ({"rollout/entropy": 2.0}, {}, "--ci-disable-kl-checker", "rollout/entropy is 2"),
        ({}, {GAP: 0.02}, "--ci-train-rollout-logprob-abs-diff-threshold 0.01", "abs_diff is 0.02, above"),
        ({}, {GAP: float("nan")}, "", "abs_diff is nan"),
        ({}, {"train/ppo_kl": 1e-6}, "", "train/ppo_kl is 1e-06"),
        ({}, {"train/kl_loss": 1e-6}, "", "train/kl_loss is 1e-06"),
        ({"rollout/log_probs": -0.4, "rollout/ref_log_probs": -0.3}, {}, "", "the difference of rollout/log_probs"),
        ({}, {"train/ppo_kl": 1e-6, "train/kl_loss": 1.0}, "--ci-disable-kl-checker", None),
    ],
)
def test_ci_test_stops_a_job_that_fails_a_check(folder, rollout, step, flags, message):
    config, report = trainer_config(folder, "--ci-test", *flags.split()), TrainReport((step,), rollout)
    if message is None:
        assert check_report(config, "actor", 0, report) is None
    else:
        with pytest.raises(JobError, match=f"--ci-test failed in rollout 0: .*{message}"):
            check_report(config, "actor", 0, report)


def test_a_deterministic_run_repeats_its_bits_and_its_saved_norms(folder, tmp_path):
    norms = tmp_path / "norms" / "{role}-{rollout_id}-{step_id}.pt"

    def run(flag, seed):
        flags = ("--deterministic-mode", "--ci-test", "--use-kl-loss", "--kl-loss-type", "low_var_kl", flag, norms)
        config = trainer_config(folder, *flags)
        trainer = Trainer(config)
        assert torch.are_deterministic_algorithms_enabled()
        train_rollout(trainer, config, random_sequences(seed))
        return dict(trainer.named_weights())

    (first,), (again,) = run_ranks(1, run, "--ci-save-grad-norm", 0), run_ranks(1, run, "--ci-load-grad-norm", 0)
    assert all(torch.equal(first[name], again[name]) for name in first)
    with pytest.raises(JobError, match=r"--ci-load-grad-norm: the gradient norm is .*actor-0-0\.pt holds"):
        run_ranks(1, run, "--ci-load-grad-norm", 1)


def test_hooks_run_in_slimes_order_and_a_reset_optimizer_starts_afresh(folder):
    hooks = {"init": "at_start", "before-log-prob-hook": "before_scoring", "before-train-step-hook": "before_step"}
    flags = [word for kind, name in hooks.items() for word in (f"--custom-megatron-{kind}-path", f"{__name__}.{name}")]
    constant = ("--lr", 1e-3, "--lr-decay-style", "constant", "--weight-decay", 0, "--adam-eps", 1e-30)
    config = trainer_config(folder, *flags, *constant, "--use-kl-loss", "--reset-optimizer-states")

    def run():
        trainer = Trainer(config, load_trainer_hooks(config))
        train_rollout(trainer, config, random_sequences(0))
        before = dict(trainer.named_weights())["model.norm.weight"]
        train_rollout(trainer, config, random_sequences(1), rollout_id=1)
        return CALLS, dict(trainer.named_weights())["model.norm.weight"] - before

    ((calls, change),) = run_ranks(1, run)
    scoring = [("score", "ref_", 1), ("score", "", 1)]
    assert calls == [("start", 1e-3), *scoring, ("step", 0, 0, 0, True), *scoring, ("step", 1, 0, 1, True)]
    # Adam's first step moves every weight by the learning rate, whatever its gradient.
    assert change.abs().tolist() == pytest.approx([1e-3] * len(change), rel=1e-3)
