"""The batch step that scripts/slurm.sh submits: Ray on the allocation, the job, and a requeue before the time limit."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator

from slimecp.cluster.private import PrivateRay
from slimecp.errors import JobError, UsageError
from slimecp.system.stop_signals import STOP_SIGNALS, handling

logger = logging.getLogger(__name__)

_JOIN, _READY = "--join", "this node has joined Ray\n"


def main(command: list[str]) -> int:
    if command[0] == _JOIN:
        _join(command[1])
    job: subprocess.Popen[bytes] | None = None
    received: set[int] = set()

    def stop(number: int, _: object) -> None:
        received.add(number)
        if job:
            job.terminate()

    with handling((signal.SIGUSR1, *STOP_SIGNALS), stop), _ray() as variables:
        if received:
            raise JobError("Slurm's signal came before the job had started; give it a longer --time")
        # SLIMECP_DIRECT makes a launcher run the job as this child, where a signal reaches it.
        job = subprocess.Popen([*command, "--auto-resume"], env=os.environ | variables | {"SLIMECP_DIRECT": "1"})
        status = job.wait()
    status = status if status >= 0 else 128 - status
    # After scancel there is nothing to go on with, and after a preemption Slurm requeues the job itself.
    if received == {signal.SIGUSR1} and status == 128 + signal.SIGTERM:
        logger.info("Requeueing, since the time limit is near")
        return subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
    return status


@contextlib.contextmanager
def _ray() -> Iterator[dict[str, str]]:
    """The variables by which the job finds it. On one node the job starts its own, on loopback."""
    if not (others := int(os.environ["SLURM_JOB_NUM_NODES"]) - 1):
        yield {"RAY_ADDRESS": "local"}
        return
    with contextlib.ExitStack() as stack:
        head = PrivateRay(host=_head_address())
        stack.callback(head.stop)
        step = ["srun", f"--nodes={others}", f"--ntasks={others}", f"--exclude={os.environ['SLURMD_NODENAME']}"]
        step += [
            "--cpu-bind=none",
            "--kill-on-bad-exit",
            "--unbuffered",
            sys.executable,
            "-m",
            "slimecp.cli.slurm",
            _JOIN,
            head.address,
        ]
        pipe = subprocess.PIPE
        nodes = subprocess.Popen(step, env=os.environ | head.environment, stdin=pipe, stdout=pipe, text=True)
        stack.enter_context(nodes)  # which closes their input, and so ends them
        assert nodes.stdout
        for _ in range(others):
            if _READY not in nodes.stdout:
                raise JobError(f"a node could not join Ray at {head.address}; its error is above")
        yield head.environment | {"RAY_ADDRESS": head.address}


def _head_address() -> str:
    if given := os.environ.get("SLIMECP_HEAD_IP"):
        return given
    address = socket.gethostbyname(socket.gethostname())
    if ipaddress.ip_address(address).is_loopback:
        raise UsageError(f"this node's name stands for {address}, which other nodes cannot reach; set SLIMECP_HEAD_IP")
    return address


def _join(address: str) -> None:
    host, _, port = address.rpartition(":")
    with socket.create_connection((host, int(port))) as connection:
        own_address = connection.getsockname()[0]
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the job needs this node to save
    node = PrivateRay(host=own_address, join=address)
    print(_READY, end="", flush=True)
    sys.stdin.read()
    node.stop()
    sys.exit(0)
