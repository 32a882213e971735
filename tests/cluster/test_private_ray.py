import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from slimecp.cluster.session import ray_session
from slimecp.errors import UsageError
from tests.cluster.light_trainer import TRAIN_ONLY
from tests.engine.setups import job_flags, shapes_only


@pytest.mark.slow
def test_two_jobs_run_side_by_side_and_leave_nothing_however_they_are_ended(tmp_path):
    flags = job_flags(shapes_only(tmp_path), *TRAIN_ONLY.split())
    command = [sys.executable, "-m", "tests.cluster.light_trainer", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    drivers = {
        number: subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, stdout=subprocess.PIPE)
        for number in (signal.SIGTERM, signal.SIGKILL)
    }
    try:
        assert [driver.stdout.readline() for driver in drivers.values()] == [b"started\n"] * 2
        for number, driver in drivers.items():
            processes = psutil.Process(driver.pid).children(recursive=True)
            assert any("LightActor" in process.name() for process in processes)
            scratch = Path(processes[0].environ()["TMPDIR"])
            driver.send_signal(number)
            assert driver.wait(60) == (143 if number == signal.SIGTERM else -9)
            _, alive = psutil.wait_procs(processes, timeout=0 if number == signal.SIGTERM else 30)
            assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
            assert not scratch.exists()
    finally:
        for driver in drivers.values():
            driver.kill()
            driver.communicate()


def test_a_submission_address_is_not_taken_for_a_cluster_to_join(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    with pytest.raises(UsageError, match="ray job submit"), ray_session():
        pass
