"""`python -m slimecp.cluster.head`: a private Ray cluster on this machine that takes `ray job submit`."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from slimecp.cluster.private import PrivateRay
from slimecp.config.secrets import hide_secrets, move_keys_to_variables
from slimecp.errors import JobError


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
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        cluster = PrivateRay(arguments.dashboard_port, arguments.num_nodes, arguments.num_gpus)
    except JobError as error:
        parser.exit(1, f"error: {error}\n")
    try:
        addresses = {"RAY_ADDRESS": cluster.address, "RAY_API_SERVER_ADDRESS": f"http://{cluster.dashboard}"}
        variables = cluster.environment | addresses
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        if arguments.env_file:
            _write_privately(arguments.env_file, exports)
        if arguments.command:
            return subprocess.run(command, env=os.environ | variables).returncode
        if not arguments.env_file:
            print(exports, end="", flush=True)
        while True:
            signal.pause()
    except OSError as error:
        parser.exit(2, f"error: {error}\n")
    finally:
        cluster.stop()


def _write_privately(path: Path, text: str) -> None:
    """The file appears whole, so a script may wait for it, and only its owner can read the token."""
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.touch(mode=0o600, exist_ok=False)
    partial.write_text(text)
    partial.replace(path)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
