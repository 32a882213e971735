"""Asks math-verify whether two answers are equal, in worker processes that die when they take too long.

An answer such as 9^{9^{9^9}} keeps SymPy inside one C call, which no thread or signal handler can interrupt.
"""

import atexit
import contextlib
import json
import logging
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path

from slimecp.errors import JobError

logger = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 5.0
WORKERS = max(1, min(8, len(os.sched_getaffinity(0)) // 2))

type _Worker = subprocess.Popen[str]

_slots = threading.Semaphore(WORKERS)
_idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()


def equivalent(answer: str, truth: str) -> bool:
    """False if no verdict comes within the time limit."""
    with _slots:
        try:
            worker = _idle.get_nowait()
        except queue.Empty:
            worker = _start()
        verdict = _exchange(worker, json.dumps([answer, truth, TIME_LIMIT_SECONDS]) + "\n")
        if verdict:
            _idle.put(worker)
        else:
            _stop(worker)
            logger.warning("No verdict within %g s on the answer %.80r; it counts as wrong", TIME_LIMIT_SECONDS, answer)
        return verdict == "True"


@atexit.register
def stop_workers() -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            _stop(_idle.get_nowait())


def _start() -> _Worker:
    # By file, so that it imports nothing of ours; in its own process group, so that Ctrl-C does not reach it.
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0)
    if _exchange(worker, "") != "ready":
        _stop(worker)
        raise JobError(f"the math-verify worker did not start (exit status {worker.returncode})")
    return worker


def _exchange(worker: _Worker, request: str) -> str:
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(request)
        worker.stdin.flush()
    except BrokenPipeError:
        return ""
    return worker.stdout.readline().strip()


def _stop(worker: _Worker) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()
