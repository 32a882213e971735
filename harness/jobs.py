"""Runs whole jobs as a user would, and checks that they leave no process behind."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
TRAIN, TRAIN_ASYNC = (sys.executable, ROOT / "train.py"), (sys.executable, ROOT / "train_async.py")
PLUGINS = "harness.plugins"
GAP = "train/train_rollout_logprob_abs_diff"


@contextmanager
def started(folder, *command, **environment):
    """Yields the process, whose output goes to `output.txt`."""
    mark = uuid.uuid4().hex
    environment = os.environ | {"PYTHONPATH": str(ROOT), "SLIMECP_TEST_JOB": mark, "SPT_NOENV": "1"} | environment
    with (folder / "output.txt").open("w") as output:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
        process.wait(timeout=800)
        deadline = time.monotonic() + 10
        while (left := _marked(mark)) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not left, f"processes outlived the job: {left}"
    finally:
        for leftover in _marked(mark):
            with suppress(psutil.Error):
                leftover.kill()
        print(output_of(folder))


def run(folder, *command, status=0, **environment):
    with started(folder, *command, **environment) as process:
        pass
    assert process.returncode == status
    return output_of(folder)


def output_of(folder):
    return (folder / "output.txt").read_text()


def series(path, name):
    # A running job may be in the middle of the last line.
    lines = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [line[name] for line in lines if name in line]


def processes_named(process, word):
    """The job's processes that have `word` in their command line, without their supervisors."""
    family = {each.pid for each in psutil.Process(process.pid).children(recursive=True)}
    lines = {each: " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])}
    return [each for each, line in lines.items() if each.pid in family and word in line and "supervisor" not in line]


def signal_all(process, number):
    """As a scheduler ends a job. Its helpers get the signal first, which is the harder order."""
    driver = psutil.Process(process.pid)
    for each in [*driver.children(recursive=True), driver]:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _marked(mark):
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if (process.info["environ"] or {}).get("SLIMECP_TEST_JOB") == mark]
