"""A job outlives its launcher's kill for as long as it needs to save."""

import signal
import sys
import time

import psutil
import pytest

from harness.jobs import PLUGINS, TRAIN, output_of, started, write_rows

DETACHED = """
import signal, sys, time
from pathlib import Path
from slimecp.system.detach import detach

def save(*_):
    Path("stopping").touch()
    while not Path("go").exists():
        time.sleep(0.02)
    Path("saved").touch()
    sys.exit(7)

detach()
signal.signal(signal.SIGTERM, save)
Path("running").touch()
time.sleep(600)
"""
SLOW_STEP = """
import time
from pathlib import Path

def before_step(args, rollout_id, *_):
    while rollout_id == 1 and not Path("go").exists():
        Path("training").touch()
        time.sleep(0.05)
"""


def wait_for(condition):
    deadline = time.monotonic() + 500
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("numbers", [[signal.SIGTERM], [signal.SIGTERM, signal.SIGKILL], [signal.SIGKILL]])
def test_the_stand_in_passes_on_signals_and_the_status_and_its_death_stops_the_job(tmp_path, numbers):
    with started(tmp_path, sys.executable, "-c", DETACHED) as process:
        wait_for(lambda: (tmp_path / "running").exists() and not psutil.Process(process.pid).children())
        for number in numbers:
            process.send_signal(number)
            wait_for((tmp_path / "stopping").exists)
        (tmp_path / "go").touch()
        wait_for((tmp_path / "saved").exists)
    assert process.returncode == (-signal.SIGKILL if signal.SIGKILL in numbers else 7)


@pytest.mark.slow
def test_a_submitted_job_saves_though_ray_kills_it_after_a_hangup(checkpoint, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", [{"input": f"p{row}"} for row in range(8)])
    (tmp_path / "slow.py").write_text(SLOW_STEP)
    flags = f"""
        --device cpu --hf-checkpoint {checkpoint("llama", num_hidden_layers=1)} --actor-num-gpus-per-node 1
        --prompt-data prompts.jsonl --debug-train-only --custom-generate-function-path {PLUGINS}.scripted
        --rollout-batch-size 2 --n-samples-per-prompt 2 --num-steps-per-rollout 1 --num-rollout 9 --save run
        --custom-megatron-before-train-step-hook-path slow.before_step
    """
    head = sys.executable, "-m", "slimecp.cluster.head", "--"
    submit = sys.executable, "-m", "ray.scripts.scripts", "job", "submit", "--", "env", "-C", tmp_path
    command = "env", "--default-signal=HUP", *head, *submit, *TRAIN, *flags.split()
    with started(tmp_path, *command, RAY_JOB_STOP_WAIT_TIME_S="1") as process:
        wait_for(lambda: (tmp_path / "training").exists() or process.poll() is not None)
        process.send_signal(signal.SIGHUP)  # the head then stops the job as `ray job stop` does
        wait_for(lambda: output_of(tmp_path).count("to save and end") == 2 or process.poll() is not None)
        (tmp_path / "go").touch()
    assert process.returncode == 128 + signal.SIGHUP
    assert [path.name for path in tmp_path.glob("run/iter_*")] == ["iter_0000001"]
