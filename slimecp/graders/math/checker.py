"""Decides whether two answers are equal. Algebra runs in worker processes that die when they take too long.

An answer such as 9^{9^{9^9}} keeps SymPy inside one C call, which no thread or signal handler can interrupt.
"""

import atexit
import contextlib
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from fractions import Fraction
from pathlib import Path

from slimecp.errors import JobError
from slimecp.graders.math.structure import same_answer

logger = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 5.0
WORKERS = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
_MAX_ANSWER_CHARACTERS = 2000
_TRIES_WITH_NEW_WORKERS = 2

type _Worker = subprocess.Popen[str]

_slots = threading.Semaphore(WORKERS)
_idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()


class _OutOfTime(Exception):
    pass


class _Deadly(Exception):
    pass


class _TimedAlgebra:
    """All the questions about one answer share the time limit."""

    def __init__(self) -> None:
        self._seconds_left = TIME_LIMIT_SECONDS

    def equal(self, answer: str, truth: str, slack: Fraction = Fraction(0)) -> bool:
        return bool(self._ask("equal", answer, truth, str(slack)))

    def ratio_sign(self, answer: str, truth: str) -> int:
        return self._ask("ratio_sign", answer, truth)

    def _ask(self, *question: str) -> int:
        request = json.dumps([self._seconds_left, *question]) + "\n"
        if self._seconds_left <= 0:
            raise _OutOfTime
        with _slots:
            # Idle workers may all have been killed together, so only the first try takes one of them.
            for new_worker in (_idle_or_new, *[_start] * _TRIES_WITH_NEW_WORKERS):
                worker, started = new_worker(), time.monotonic()
                if verdict := _exchange(worker, request):
                    self._seconds_left -= time.monotonic() - started
                    _idle.put(worker)
                    return int(verdict)
                _stop(worker)
                if worker.returncode == -signal.SIGALRM:
                    raise _OutOfTime
        raise _Deadly


def equivalent(answer: str, truth: str) -> bool:
    """False if no verdict comes within the time limit."""
    if len(answer) > _MAX_ANSWER_CHARACTERS:
        return answer == truth
    try:
        return same_answer(answer, truth, _TimedAlgebra())
    except _OutOfTime:
        logger.warning("No verdict within %g s on the answer %.80r; it counts as wrong", TIME_LIMIT_SECONDS, answer)
    except _Deadly:
        logger.warning("The answer %.80r ends every worker that examines it; it counts as wrong", answer)
    except (RecursionError, ValueError):  # brackets nested hundreds deep, or more digits than Python converts
        pass
    return False


@atexit.register
def stop_workers() -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            _stop(_idle.get_nowait())


def _idle_or_new() -> _Worker:
    try:
        return _idle.get_nowait()
    except queue.Empty:
        return _start()


def _start() -> _Worker:
    # By file, so that it imports nothing of ours; in its own process group, so that Ctrl-C does not reach it.
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0)
    if _exchange(worker, "") != "ready":
        _stop(worker)
        raise JobError(f"the maths grader's worker did not start (exit status {worker.returncode})")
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
