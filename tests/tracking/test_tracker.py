import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

from harness.shapes import qwen35_shapes
from slimecp.config import parse_config
from slimecp.tracking import Tracker

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TENSORBOARD_DIR", raising=False)
    batch = ["--rollout-batch-size", "32", "--num-steps-per-rollout", "4"]
    return ["--hf-checkpoint", str(qwen35_shapes(tmp_path, "0.8B")), *batch]


@pytest.fixture
def tracker(base):
    return lambda flags: Tracker(parse_config([*base, *flags.split()], "plan"))


def test_the_file_is_strict_json_and_readable_while_the_job_runs(tracker, tmp_path):
    with tracker("--save run") as metrics:
        metrics.log({"train/step": 3, "train/loss": np.float32(0.5), "train/grad_norm": float("inf")})
        metrics.log({})
        record = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert record.pop("time") > 0
    assert record == {"format_version": 1, "train/step": 3, "train/loss": 0.5, "train/grad_norm": None}


def test_a_resumed_job_appends_after_a_line_that_was_cut_short(tracker, tmp_path):
    (tmp_path / "m.jsonl").write_text('{"rollout/step": 0}\n{"roll')
    with tracker("--metrics-file m.jsonl --wandb-always-use-train-step") as metrics:
        metrics.log({"rollout/step": 2, "rollout/raw_reward": 1})
    first, _, last = (tmp_path / "m.jsonl").read_text().splitlines()
    assert (json.loads(first)["rollout/step"], json.loads(last)["rollout/step"]) == (0, 8)


def test_a_full_disk_is_reported_once_and_ends_nothing(tracker, caplog):
    with tracker("--metrics-file /dev/full") as metrics:
        for step in range(3):
            metrics.log({"train/step": step})
    assert caplog.text.count("No space left") == 1


def test_tensorboard_reads_back_each_metric_on_its_own_axis(tracker):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tracker("--use-tensorboard --tb-project-name p --tb-experiment-name e") as metrics:
        metrics.log({"train/step": 8, "train/loss": 0.25, "train/note": "text"})
        metrics.log({"eval/step": 2, "eval/aime": 1})
    events = EventAccumulator("tensorboard_log/p/e").Reload()
    read = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert read == {"train/loss": [(8, 0.25)], "eval/aime": [(2, 1)]}


WANDB_JOB = """
import sys
from slimecp.config import parse_config
from slimecp.tracking import Tracker

with Tracker(parse_config(sys.argv[1:], "plan")) as tracker:
    tracker.log({"train/step": 8, "train/loss": 0.25})
    tracker.log({"rollout/step": 2, "perf/step_time": 1.5})
"""


def wandb_records(path):
    """The records of a run file: a 7-byte header, then pieces that never cross a 32 KiB block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_gets_metrics_axes_and_settings_but_never_the_key(base, tmp_path):
    flags = f"--use-wandb --wandb-mode offline --wandb-project p --wandb-group g --wandb-dir w --wandb-key {KEY}"
    (tmp_path / "job.py").write_text(WANDB_JOB)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "XDG_"))}
    job = subprocess.run(
        [sys.executable, "job.py", *base, *flags.split()],
        env=environment | {"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    (path,) = tmp_path.glob("w/wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.run_group[:2]) == ("p", "g_")
    assert {item.key: item.value_json for item in run.config.update}["rollout_batch_size"] == "32"
    logged = {item.key or item.nested_key[0]: item.value_json for record in records for item in record.history.item}
    assert (logged["train/loss"], logged["train/step"], logged["perf/step_time"]) == ("0.25", "8", "1.5")
    axes = {record.metric.name: record.metric.step_metric for record in records}
    assert (axes["train/loss"], axes["perf/step_time"]) == ("train/step", "rollout/step")
    assert KEY not in job.stdout + job.stderr
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
