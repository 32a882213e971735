"""Kills a live job's trainer ranks, router and engine at random moments, and checks that the one launch finishes.

    python -m benchmarks.healing synchronous [--colocate] [--seed N] [FLAGS OF THE JOB]
    python -m benchmarks.healing fully-async

Each SIGKILL comes at a uniform moment of a phase: generation, training, or the save and sync after it. Under
`fully-async` generation goes on through all three. Afterwards the report must show every rollout once, no prompt may
be trained twice or lost, each kill must be counted in the metrics, and no process may be left.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from subprocess import Popen

import torch

from benchmarks.faults import wait_for
from harness.jobs import GAP, PLUGINS, TRAIN, TRAIN_ASYNC, processes_named, series, started, write_rows
from harness.models import tiny_checkpoint
from slimecp.tracking.report.runs import read_runs

VICTIMS = {"trainer": "TrainerActor", "router": "router_main", "engine": "sglang::scheduler"}
KILLS = ["trainer"] * 4 + ["router"] * 3 + ["engine"] * 3  # an engine is restarted three times an hour at most
# What is logged just before a phase, and the times that make it up.
PHASES = {
    "generation": ("perf/step_time", ["perf/rollout_time"]),
    "training": ("rollout/raw_reward", ["perf/train_time"]),
    "save or sync": ("perf/actor_train_time", ["perf/update_weights_time"]),
}
ROLLOUTS, BATCH, STALENESS = 60, 2, 2
MODES = {
    "synchronous": TRAIN,
    "fully-async": (*TRAIN_ASYNC, "--fully-async", "--max-weight-staleness", STALENESS, "--use-tis"),
}


def job_flags(folder: Path) -> list[str]:
    write_rows(folder / "prompts.jsonl", [{"input": str(row)} for row in range(1000)])
    return f"""
        --device cpu --hf-checkpoint {tiny_checkpoint(folder / "model")} --prompt-data prompts.jsonl
        --actor-num-gpus-per-node 2 --context-parallel-size 2 --rollout-num-gpus 1 --update-weight-buffer-size 1
        --num-rollout {ROLLOUTS} --rollout-batch-size {BATCH} --n-samples-per-prompt 2 --num-steps-per-rollout 1
        --rollout-max-response-len 16 --lr 1e-3 --group-rm --custom-rm-path {PLUGINS}.odd_share
        --save run --save-interval 2 --keep-last-checkpoints 2 --save-debug-rollout-data trained/{{rollout_id}}.pt
        --max-trainer-restarts {KILLS.count("trainer")}
    """.split()


def kill_and_wait(process: Popen, metrics: Path, victim: str, phase: str, draw: random.Random) -> float:
    """Returns the seconds until the restart is counted, and a rollout has been trained after it."""

    def wait_for_more(name: str) -> None:
        logged = len(series(metrics, name))
        wait_for(process, lambda: len(series(metrics, name)) > logged, 0.01)

    counter = f"health/{victim}_restarts"
    before, target = series(metrics, counter)[-1], draw.choice(processes_named(process, VICTIMS[victim]))
    logged_first, parts = PHASES[phase]
    delay = draw.uniform(0, sum(median(series(metrics, part)) for part in parts))
    wait_for_more(logged_first)
    time.sleep(delay)
    target.kill()
    killed = time.monotonic()
    wait_for(process, lambda: series(metrics, counter)[-1] > before, 0.2)
    wait_for_more("perf/step_time")
    return time.monotonic() - killed


def check(folder: Path, mode: str) -> str:
    metrics = folder / "run/metrics.jsonl"
    (run,) = read_runs([metrics])
    for name in ("rollout/raw_reward", "train/loss"):
        assert [step for step, _ in run.curves[name].points] == list(range(ROLLOUTS)), name
    dumps = [torch.load(folder / f"trained/{rollout_id}.pt")["samples"] for rollout_id in range(ROLLOUTS)]
    trained = Counter(int(sample["prompt"]) for samples in dumps for sample in samples)
    assert set(trained.values()) == {2}, "a prompt was trained twice"
    in_flight_at_the_end = 0 if mode == "synchronous" else (STALENESS + 1) * BATCH
    assert set(range(ROLLOUTS * BATCH - in_flight_at_the_end)) <= set(trained), "a prompt was lost"
    counts = {victim: series(metrics, f"health/{victim}_restarts")[-1] for victim in VICTIMS}
    assert counts == Counter(KILLS), counts
    gaps = series(metrics, GAP)
    if mode == "synchronous":
        assert max(gaps) <= 1e-3, "an engine served other weights than the trainer's"
        freshness = f"largest log-prob gap {max(gaps):.1e}"
    else:
        staleness = max(series(metrics, "rollout/fully_async/max_staleness"))
        assert staleness <= STALENESS
        freshness = f"largest staleness {staleness}"
    return f"{ROLLOUTS} rollouts, {len(gaps) - ROLLOUTS} repeated; restarts {counts}; {freshness}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=list(MODES))
    parser.add_argument("--seed", type=int, default=0)
    options, extra = parser.parse_known_args()
    draw, phases = random.Random(options.seed), list(PHASES)
    kills = [(victim, phases[number % len(phases)]) for number, victim in enumerate(KILLS)]  # each in each phase
    draw.shuffle(kills)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        metrics = folder / "run/metrics.jsonl"
        with started(folder, *MODES[options.mode], *job_flags(folder), *extra) as process:
            wait_for(process, lambda: series(metrics, "health/trainer_restarts"), 0.2)
            for victim, phase in kills:
                seconds = kill_and_wait(process, metrics, victim, phase, draw)
                print(f"{victim:8} killed in {phase:13} training again after {seconds:4.0f} s", flush=True)
        assert process.returncode == 0
        print(f"== {options.mode}: survived {len(kills)} of {len(kills)} kills. {check(folder, options.mode)}")


if __name__ == "__main__":
    main()
