"""Runs a command, and ends everything it started when it exits, on SIGRTMIN or SIGINT, or when our parent dies.

SIGTERM and SIGHUP, which may be sent to all of a job's processes, reach the command as SIGTERM. It may have reason to
outlive that.

Usage: python supervisor.py PARENT_PID SCRATCH_FOLDER COMMAND...
"""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = {signal.SIGINT, signal.SIGRTMIN}
_PASSED_ON = {signal.SIGTERM, signal.SIGHUP}


def supervise(parent: int, scratch: str, command: list[str]) -> int:
    prctl = ctypes.CDLL(None).prctl
    # Orphaned descendants become our children, so none can slip away.
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    watched = _STOP_SIGNALS | _PASSED_ON | {signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)

    def prepare_child() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    try:
        child = subprocess.Popen(command, preexec_fn=prepare_child)
        while child.poll() is None and os.getppid() == parent:
            received = signal.sigtimedwait(watched, 0.2)
            if received and received.si_signo in _STOP_SIGNALS:
                break
            if received and received.si_signo in _PASSED_ON:
                child.terminate()
        status = child.returncode or 0
        return status if status >= 0 else 128 - status
    finally:
        _kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            _unlink_shared_memory(process.pid)
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def _unlink_shared_memory(pid: int) -> None:
    """SGLang's files in /dev/shm would stay there until the machine restarts."""
    with contextlib.suppress(OSError):
        for path in re.findall(r" (/dev/shm/sgl\S+)$", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE):
            Path(path).unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
