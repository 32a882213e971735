"""Lets a job finish saving although its launcher kills it.

`ray job stop` sends SIGTERM to the job's processes, and SIGKILL three seconds later. So the process that Ray started
stays behind as a stand-in, and the job goes on in another that is not its descendant. Between them sits a keeper,
which is the job's parent.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time
from typing import NoReturn

STOP_SECONDS = 3600  # for a stopped job to finish its training step and save
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def detach() -> None:
    """Returns in the new process, so call it before any thread starts.

    The stand-in passes signals on and exits with the job's status. If it is killed, the job gets SIGTERM.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    stand_in, keeper = socket.socketpair()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # until each process has its own handlers
    if child := os.fork():
        keeper.close()
        os.waitpid(child, 0)
        _stand_in(stand_in, mask)
    stand_in.close()
    os.setsid()
    if os.fork():
        os._exit(0)
    if job := os.fork():
        _keep(job, keeper)
    keeper.close()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _stand_in(keeper: socket.socket, mask: set[int | signal.Signals]) -> NoReturn:
    status = b""
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: keeper.send(bytes([number])))
    with contextlib.suppress(OSError):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = keeper.recv(1)
    os._exit(status[0] if status else 1)


def _keep(job: int, stand_in: socket.socket) -> NoReturn:
    watched, deadline, signalled = [stand_in], float("inf"), False
    try:
        while not (ended := os.waitpid(job, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                os.kill(job, signal.SIGKILL)
            if not select.select(watched, [], [], 0.1)[0]:
                continue
            if number := stand_in.recv(1):
                os.kill(job, number[0])
                signalled = True
                continue
            watched, deadline = [], time.monotonic() + STOP_SECONDS
            if not signalled:
                os.kill(job, signal.SIGTERM)
        status = os.waitstatus_to_exitcode(ended[1])
        stand_in.send(bytes([status if status >= 0 else 128 - status]))
    finally:
        os._exit(0)
