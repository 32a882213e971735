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

from slimecp.cluster.private import PrivateRay
from slimecp.config.secrets import hide_secrets, move_keys_to_variables
from slimecp.errors import JobError

_STOP_SECONDS = 3600  # for a signalled job to finish its training step and save. Ray would allow three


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

    # Ray logs and lists a job's command. The nodes inherit this environment, and so does the job.
    command, keys = move_keys_to_variables(arguments.command)
    os.environ.update(keys)
    hide_secrets()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _exit)
    os.environ.setdefault("RAY_JOB_STOP_WAIT_TIME_S", str(_STOP_SECONDS))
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
            return running.wait()
        if not arguments.env_file:
            print(exports, end="", flush=True)
        while True:
            signal.pause()
    except SystemExit as signalled:
        _let_jobs_save(cluster, running, forward=signalled.code == 128 + signal.SIGTERM)
        raise
    except OSError as error:
        parser.exit(2, f"error: {error}\n")
    finally:
        if running:
            running.kill()
        cluster.stop()


def _exit(number: int, _: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a repeat must not cut a save short. Ctrl-C still does
    sys.exit(128 + number)


def _let_jobs_save(cluster: PrivateRay, command: subprocess.Popen[bytes] | None, forward: bool) -> None:
    """Stops the submitted jobs, and then the command, which has had a Ctrl-C already, and waits for them."""
    os.environ.update(cluster.environment | {"RAY_API_SERVER_ADDRESS": f"http://{cluster.dashboard}"})
    from ray.job_submission import JobSubmissionClient  # now that it finds the token

    with contextlib.suppress(OSError, RuntimeError):  # a Ray that is gone has no job left
        client = JobSubmissionClient(f"http://{cluster.dashboard}")
        for job in client.list_jobs():
            if job.submission_id and client.stop_job(job.submission_id):
                print(f"Waiting for {job.submission_id} to save and end; Ctrl-C ends it now", file=sys.stderr)
                while not client.get_job_status(job.submission_id).is_terminal():
                    time.sleep(0.5)
    if command:
        if forward:
            command.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            command.wait(_STOP_SECONDS)


def _write_privately(path: Path, text: str) -> None:
    """The file appears whole, so a script may wait for it, and only its owner can read the token."""
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.touch(mode=0o600, exist_ok=False)
    partial.write_text(text)
    partial.replace(path)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
