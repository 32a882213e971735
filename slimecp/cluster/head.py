"""`python -m slimecp.cluster.head`: a private Ray cluster on this machine that takes `ray job submit`."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from slimecp.cluster.private import PrivateRay
from slimecp.config.secrets import hide_secrets, secrets_in_file
from slimecp.errors import JobError
from slimecp.system.detach import STOP_SECONDS
from slimecp.system.stop_signals import STOP_SIGNALS, drop_unread_output, handling, ignore_stop_signals


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m slimecp.cluster.head",
        description="Runs a loopback-only Ray cluster with token authentication, for as long as COMMAND runs or, "
        "without one, until it is signalled. Its address and token are given as environment variables.",
    )
    parser.add_argument("--dashboard-port", type=int, default=0, help="default: a free port")
    parser.add_argument("--num-gpus", type=int, help="GPUs that each node declares; default: those found")
    parser.add_argument("--num-nodes", type=int, default=1, help="Ray nodes, all on this machine")
    parser.add_argument("--env-file", type=Path, help="write the variables here, to be sourced, instead of printing")
    parser.add_argument("command", nargs="*", metavar="COMMAND", help="after --; for example: ray job submit -- ...")
    arguments = parser.parse_args(argv)

    hide_secrets()

    signal.signal(signal.SIGINT, _exit)
    os.environ.setdefault("RAY_JOB_STOP_WAIT_TIME_S", str(STOP_SECONDS))  # a job is listed as running while it saves
    # Ray logs and lists a job's command. The nodes inherit this environment, and so does the job.
    with secrets_in_file(arguments.command) as (command, variable), handling(STOP_SIGNALS, _exit):
        os.environ.update(variable)
        return _serve(parser, arguments, command)


def _serve(parser: argparse.ArgumentParser, arguments: argparse.Namespace, command: list[str]) -> int:
    try:
        cluster = PrivateRay(arguments.dashboard_port, arguments.num_nodes, arguments.num_gpus)
    except JobError as error:
        parser.exit(1, f"error: {error}\n")
    running = None
    try:
        addresses = {"RAY_ADDRESS": cluster.address, "RAY_API_SERVER_ADDRESS": f"http://{cluster.dashboard}"}
        variables = cluster.environment | addresses
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        if arguments.env_file:
            _write_privately(arguments.env_file, exports)
        if arguments.command:
            running = subprocess.Popen(command, env=os.environ | variables)
            status = running.wait()
            _wait_for_drivers(cluster)
            return status
        if not arguments.env_file:
            print(exports, end="", flush=True)
        while True:
            signal.pause()
    except SystemExit as signalled:
        _let_jobs_save(cluster, running, forward=signalled.code != 128 + signal.SIGINT)
        raise
    except OSError as error:
        parser.exit(2, f"error: {error}\n")
    finally:
        if running:
            running.kill()
        cluster.stop()


def _exit(number: int, _: object) -> None:
    ignore_stop_signals()  # a repeat must not cut a save short. Ctrl-C still does
    sys.exit(128 + number)


def _let_jobs_save(cluster: PrivateRay, command: subprocess.Popen[bytes] | None, forward: bool) -> None:
    """Stops the submitted jobs, and then the command, which has had a Ctrl-C already, and waits for them."""
    with contextlib.suppress(OSError, RuntimeError):  # a Ray that is gone has no job left
        client = _job_client(cluster)
        for job in client.list_jobs():
            if job.submission_id and client.stop_job(job.submission_id):
                _say(f"Waiting for {job.submission_id} to save and end; Ctrl-C ends it now")
                while not client.get_job_status(job.submission_id).is_terminal():
                    time.sleep(0.5)
    _wait_for_drivers(cluster)
    if command:
        if forward:
            command.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            command.wait(STOP_SECONDS)


def _wait_for_drivers(cluster: PrivateRay) -> None:
    """A job that Ray lists as stopped may still be saving; see `slimecp.system.detach`."""
    with contextlib.suppress(OSError, RuntimeError, psutil.Error):
        ours = {str(process.pid): process for process in psutil.Process().children(recursive=True)}
        for job in _job_client(cluster).list_jobs():
            driver = ours.get(job.driver_info.pid) if job.driver_info and job.status == "STOPPED" else None
            if driver and 1000 * driver.create_time() < job.end_time:  # else another process has its number now
                _say(f"Waiting for {job.submission_id} to save and end; Ctrl-C ends it now")
                psutil.wait_procs([driver], STOP_SECONDS)


def _job_client(cluster: PrivateRay) -> Any:
    os.environ.update(cluster.environment | {"RAY_API_SERVER_ADDRESS": f"http://{cluster.dashboard}"})
    from ray.job_submission import JobSubmissionClient  # now that it finds the token

    return JobSubmissionClient(f"http://{cluster.dashboard}")


def _say(text: str) -> None:
    drop_unread_output()
    print(text, file=sys.stderr)


def _write_privately(path: Path, text: str) -> None:
    """The file appears whole, so a script may wait for it, and only its owner can read the token."""
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.touch(mode=0o600, exist_ok=False)
    partial.write_text(text)
    partial.replace(path)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
