import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check.sh"


@pytest.mark.slow
def test_the_gpu_check_runs_at_toy_sizes(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTEST_ADDOPTS"] = "-k 'not colocated'"  # tests/end_to_end has such a job
    run = subprocess.run(["bash", SCRIPT, "out"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads((tmp_path / "out" / "results.json").read_text())
    passed = {check["check"].partition("[")[0] for check in report["checks"] if check["result"] == "passed"}
    assert passed >= {"test_parity", "test_ranks_sharing_the_card", "test_offsets_past_2_to_the_31", "test_one_update"}
    timed = [(row["kernel"], row["samples"]) for row in report["timings"] if row["total_ms"]]
    assert {("slimecp", 1), ("slimecp", 2), ("slimecp, Mamba-2", 1), ("slimecp, KDA", 1)} <= set(timed)
    assert "| FLA |" in (tmp_path / "out" / "results.md").read_text()
    rank = json.loads((tmp_path / "out" / "one-rank.json").read_text())
    assert all(0 < value < float("inf") for value in rank["figures"].values()), rank
    assert rank["kernels"][0]["ms"] >= rank["kernels"][-1]["ms"] > 0
