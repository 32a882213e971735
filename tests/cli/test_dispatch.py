import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.shapes import qwen35_shapes
from slimecp.cli import COMMANDS, main

ROOT = Path(__file__).parents[2]


def python(*argv, **options):
    return subprocess.run([sys.executable, *map(str, argv)], capture_output=True, text=True, **options)


def test_commands_are_listed_and_a_misspelt_one_gets_a_suggestion(capsys):
    assert main(["--help"]) == 0
    assert set(COMMANDS) <= set(capsys.readouterr().out.split())
    assert main([]) == main(["trian"]) == 2
    assert "did you mean train?" in capsys.readouterr().err


@pytest.mark.parametrize("entry", [[ROOT / "train.py"], [ROOT / "train_async.py"], ["-m", "slimecp", "train"]])
def test_a_mistake_exits_2_without_a_traceback(entry):
    result = python(*entry, "--colocated")
    assert (result.returncode, result.stderr) == (2, "error: unknown flag --colocated; did you mean --colocate?\n")


def test_the_asynchronous_loop_refuses_colocation(tmp_path):
    flags = "--num-rollout 1 --rollout-batch-size 8 --rollout-max-response-len 8 --colocate"
    model = qwen35_shapes(tmp_path, "0.8B")
    result = python(ROOT / "train_async.py", "--hf-checkpoint", model, "--prompt-data", __file__, *flags.split())
    assert result.returncode == 2 and "remove --colocate" in result.stderr


def run_in_command(tmp_path, body):
    """Runs `body` as a command does, from a working directory that holds it as a plugin."""
    (tmp_path / "plugin.py").write_text(body)
    code = "import sys; from slimecp.cli import run_command; sys.exit(run_command(lambda: __import__('plugin')))"
    return python("-P", "-c", code, cwd=tmp_path)


def test_a_job_error_exits_1_without_a_traceback(tmp_path):
    result = run_in_command(tmp_path, "from slimecp.errors import JobError\nraise JobError('rank 3 died')")
    assert (result.returncode, result.stderr) == (1, "error: rank 3 died\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_unwinds_the_job(tmp_path, number):
    body = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell would have us ignore it
try:
    signal.raise_signal({int(number)})
finally:
    print("cleaned up")
"""
    result = run_in_command(tmp_path, body)
    assert (result.returncode, result.stdout) == (128 + number, "cleaned up\n")
    assert result.stderr == f"Stopped by {number.name}\n"
