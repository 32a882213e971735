"""What a job under a scheduler needs: an end in time, a checkpoint on request, the best ones, and a requeue."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from harness.jobs import ROOT, started
from harness.local_job import run_locally
from tests.recovery.conftest import FLAGS, checkpoints, first_prompts, prompts_seen

SCORES = """
def evaluate(args, rollout_id, data_source, evaluation=False):
    return {"set": {"rewards": [[0.1, 0.9, 0.3, 0.8, 0.2, 0.85][rollout_id]]}}
"""
WAITING_JOB = """
import pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(int(sys.argv[1])))
pathlib.Path("arguments").write_text(repr(sys.argv[2:]))
pathlib.Path("started").touch()
time.sleep(600)
"""


def test_a_job_ends_at_its_duration_and_goes_on_whatever_flags_started_it(train, model):
    flags = f"--num-rollout 3 --save run --auto-resume --load {model} --finetune"
    for saved in ("00", "01"):
        assert "--exit-duration-in-mins" in train(f"{flags} --exit-duration-in-mins 1e-6")
        assert checkpoints() == [saved]
    train(flags)
    assert (checkpoints(), prompts_seen()) == (["02"], first_prompts(6))


def test_a_file_asks_for_a_checkpoint(train):
    plugin = """
        def before_step(args, rollout_id, *_):
            if rollout_id == 1:
                Path("run/save_now").touch()
    """
    train("--num-rollout 4 --save run", plugin=plugin)
    assert checkpoints() == ["01", "03"] and not Path("run/save_now").exists()


@pytest.mark.parametrize("more", ["", "--async-save --advantage-estimator ppo"])
def test_the_best_checkpoints_stay_beside_the_last_across_a_resume(train, model, more):
    Path("scores.py").write_text(SCORES)
    flags = f"--hf-checkpoint {model} {FLAGS.replace('--debug-train-only', more)} --load run --save run"
    flags += " --keep-last-checkpoints 1 --keep-best-checkpoints 2 --best-checkpoint-metric eval/set"
    flags += " --eval-interval 1 --eval-function-path scores.evaluate"
    for rollouts, kept in [(3, ["01", "02"]), (5, ["01", "03", "04"]), (6, ["01", "05"])]:
        run_locally(f"--num-rollout {rollouts} {flags}")
        for folder in ["run", *["run_critic"] * bool(more)]:
            assert checkpoints(folder) == kept
    assert Path("run/best").resolve().name == "iter_0000001"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--exit-duration-in-mins 5", "needs --save"),
        ("--save run --keep-best-checkpoints 1", "needs --best-checkpoint-metric"),
        (
            "--save run --keep-best-checkpoints 1 --eval-interval 1 --val-size 2 --best-checkpoint-metric eval/aime",
            "eval/aime is not logged by this job's evaluations. They log eval/val_loss",
        ),
    ],
)
def test_mistakes_are_named(train, flags, message):
    assert message in train(f"--num-rollout 1 {flags}", status=2)


@pytest.mark.parametrize(
    ("number", "status", "requeued"),
    [(signal.SIGUSR1, 143, True), (signal.SIGUSR1, 1, False), (signal.SIGTERM, 143, False)],
)
def test_the_slurm_launcher_requeues_a_job_that_saved_for_the_time_limit(tmp_path, number, status, requeued):
    """benchmarks/slurm.py uses a real Slurm. Here `sbatch` runs the script at once."""
    tools = {"sbatch": 'echo "$@" >options; cat >script; echo $$ >pid; exec bash script', "scontrol": 'echo "$@" >told'}
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", ROOT / "scripts/slurm.sh", "--time", 60, "--", "python3", "-c", WAITING_JOB, status, "a '$b'"]
    with started(tmp_path, *command, PATH=path, SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="1") as process:
        while process.poll() is None and not (tmp_path / "started").exists():
            time.sleep(0.05)
        os.kill(int((tmp_path / "pid").read_text()), number)
    assert (tmp_path / "arguments").read_text() == repr(["a '$b'", "--auto-resume"])
    assert (tmp_path / "options").read_text().endswith("--signal B:USR1@1200 --time 60\n")
    assert process.returncode == (0 if requeued else status)
    assert [each.read_text() for each in tmp_path.glob("told")] == ["requeue 7\n"] * requeued
