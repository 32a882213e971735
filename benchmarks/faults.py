"""Breaks real jobs and checks that they recover.

    python -m benchmarks.faults kills                 # SIGKILL at 10 random moments, half of them inside a save
    python -m benchmarks.faults disk --disk FOLDER    # fills FOLDER's file system, which should be a small one
    python -m benchmarks.faults engines               # kills SGLang during generation, then during a weight sync
    python -m benchmarks.faults soak                  # memory and open files over 200 rollouts of the quickstart

The first two train by SFT, which repeats exactly, and compare every step's loss with an uninterrupted job's. A skipped
prompt, or a wrong weight, moment or learning rate, would change it.
"""

import argparse
import contextlib
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import Popen

import psutil

from harness.jobs import GAP, TRAIN, output_of, run, series, started
from harness.models import tiny_checkpoint
from harness.recipes import scaled_down, separate_gpus, sft_command
from slimecp.weights.checkpoint_folder import LATEST_FILE

_SFT = ("--num-rollout", 60, "--save-interval", 2, "--keep-last-checkpoints", 2, "--eval-interval", 1000)


def wait_for(process: Popen, condition: Callable[[], object], interval: float = 0.002) -> None:
    while not condition():
        assert process.poll() is None, "the job ended first"
        time.sleep(interval)


def steps_of(folder: Path) -> list[tuple[int, float]]:
    metrics = folder / "run/metrics.jsonl"
    return list(zip(series(metrics, "train/step"), series(metrics, "train/loss"), strict=False))


def compare(folder: Path, model: Path, scratch: Path) -> str:
    run(*sft_command(scratch / "uninterrupted", model), *_SFT)
    expected, steps = dict(steps_of(scratch / "uninterrupted")), steps_of(folder)
    assert {step for step, _ in steps} == set(expected)
    assert all(loss == expected[step] for step, loss in steps)
    return f"all {len(expected)} steps have the uninterrupted job's loss; {len(steps) - len(expected)} were repeated"


def kills(scratch: Path, model: Path) -> str:
    folder, draw, inside_a_save = scratch / "killed", random.Random(0), 0
    for attempt in range(10):
        pointer, done = folder / "run" / LATEST_FILE, len(steps_of(folder))
        resume_at = int(pointer.read_text()) + 1 if pointer.exists() else 0
        with started(*sft_command(folder, model), *_SFT, *["--async-save"] * (attempt % 4 == 1)) as process:
            target = done + draw.randint(2, 4)
            wait_for(process, lambda target=target: len(steps_of(folder)) >= target)
            if attempt % 2:
                wait_for(process, lambda: list(folder.glob("run/iter_*.partial/*")))
            else:
                time.sleep(draw.uniform(0, 0.3))
            for victim in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)][::-1]:
                with contextlib.suppress(psutil.Error):
                    if victim.pid == process.pid or "TrainerActor" in " ".join(victim.cmdline()):
                        victim.kill()
        inside_a_save += any(folder.glob("run/iter_*.partial"))
        assert steps_of(folder)[done][0] == resume_at
    run(*sft_command(folder, model), *_SFT)
    return f"10 kills, {inside_a_save} leaving a partial checkpoint: {compare(folder, model, scratch)}"


def disk(scratch: Path, model: Path, small_disk: Path) -> str:
    folder = scratch / "full"
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir=small_disk) as name:
        (folder / "run").symlink_to(name)
        with started(*sft_command(folder, model), *_SFT) as process:
            wait_for(process, lambda: len(steps_of(folder)) >= 5)
            with contextlib.suppress(OSError):
                Path(name, "ballast").write_bytes(bytes(shutil.disk_usage(name).free - 100_000))
        message = output_of(folder).splitlines()[-1]
        assert process.returncode == 1 and "0.0 GiB are free" in message, message
        Path(name, "ballast").unlink()
        run(*sft_command(folder, model), *_SFT)
        return f"{message}\nAfter freeing space, {compare(folder, model, scratch)}"


def engines(scratch: Path, model: Path) -> str:
    metrics = scratch / "run/metrics.jsonl"
    slow_sync = (
        "--update-weight-buffer-size",
        "1",
        "--rollout-max-response-len",
        "100",
        "--rollout-max-context-len",
        "512",
    )
    with started(scratch, *TRAIN, *separate_gpus(scaled_down(scratch, model, *slow_sync))) as process:
        # The step time is logged just before a generation starts, and the training time just before a sync does.
        for logged, count, delay in (("perf/step_time", 1, 0.5), ("perf/actor_train_time", 3, 0.15)):
            wait_for(process, lambda logged=logged, count=count: len(series(metrics, logged)) >= count)
            time.sleep(delay)
            children = psutil.Process(process.pid).children(recursive=True)
            next(child for child in children if "sglang::scheduler" in " ".join(child.cmdline())).kill()
    gaps = series(metrics, GAP)
    assert process.returncode == 0 and max(gaps) <= 1e-3
    times = {
        phase: [round(s) for s in series(metrics, f"perf/{phase}_time")] for phase in ("rollout", "update_weights")
    }
    return f"{len(gaps)} rollouts finished, largest log-prob gap {max(gaps):.1e}; seconds by rollout: {times}"


def soak(scratch: Path) -> str:
    metrics, marks = scratch / "runs/quickstart/metrics.jsonl", range(35, 236, 50)
    flags = ("--num-rollout", 240, "--rollout-batch-size", 4, "--over-sampling-batch-size", 6, "--eval-interval", 25)
    readings: dict[psutil.Process, list[tuple[int, int]]] = {}
    names = {}
    with started(scratch, sys.executable, "-m", "slimecp", "quickstart", *flags) as process:
        for rollouts in marks:
            wait_for(process, lambda rollouts=rollouts: len(series(metrics, "perf/step_time")) >= rollouts, 0.5)
            for each in (psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)):
                readings.setdefault(each, []).append((each.memory_full_info().uss >> 20, each.num_fds()))
                words = each.cmdline()
                names[each] = words[words.index("-m") + 1] if "-m" in words[:3] else each.name()
    assert process.returncode == 0
    rows = [(names[each], values) for each, values in readings.items()]
    rows.append(("all", [tuple(map(sum, zip(*mark, strict=True))) for mark in zip(*readings.values(), strict=True)]))
    lines = [f"{name:32}" + "".join(f"{memory:8} /{files:5}" for memory, files in values) for name, values in rows]
    return "\n".join([f"Private MiB / open files after rollouts {list(marks)}", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fault", choices=["kills", "disk", "engines", "soak"])
    parser.add_argument("--disk", type=Path)
    options = parser.parse_args()
    if options.fault == "disk" and (options.disk is None or shutil.disk_usage(options.disk).free > 1 << 30):
        parser.error("disk needs --disk FOLDER on a file system with at most 1 GiB free, such as a small tmpfs")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = tiny_checkpoint(scratch / "model")
        runs = {
            "kills": lambda: kills(scratch, model),
            "disk": lambda: disk(scratch, model, options.disk),
            "engines": lambda: engines(scratch, model),
            "soak": lambda: soak(scratch),
        }
        print(f"== {options.fault}\n{runs[options.fault]()}")


if __name__ == "__main__":
    main()
