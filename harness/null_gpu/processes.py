"""Runs commands and functions in processes that have the null GPU."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, Self

from harness.null_gpu.library import environment


class ChildTraceback(Exception):
    """Carries the other process's traceback as the cause of its error."""


def run(
    command: Sequence[Any], timeout: float = 600, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """With the output captured. `options` are those of `environment`."""
    everything = os.environ | environment(**options) | dict(variables or {})
    return subprocess.run(list(map(str, command)), env=everything, capture_output=True, text=True, timeout=timeout)


def call[Result](function: Callable[..., Result], *args: Any, timeout: float = 600, **options: Any) -> Result:
    """`function(*args)` in a new process. `options` are those of `Process`."""
    with Process(**options) as process:
        return process.call(function, *args, timeout=timeout)


class Process:
    """A Python that runs functions for this one, so that many of them can share its imports.

    Functions, arguments and results are pickled, so a function has to be importable. Output goes where ours does.
    """

    def __init__(self, variables: Mapping[str, str] | None = None, **options: Any) -> None:
        everything = os.environ | environment(**options) | dict(variables or {})
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", f"import {__name__} as it; it._serve({theirs.fileno()})"]
            self._process = subprocess.Popen(command, env=everything, pass_fds=[theirs.fileno()], process_group=0)

    def call[Result](self, function: Callable[..., Result], *args: Any, timeout: float = 600) -> Result:
        """What it imports or changes stays."""
        return self._ask(False, function, args, timeout)

    def call_in_fork[Result](self, function: Callable[..., Result], *args: Any, timeout: float = 600) -> Result:
        """It leaves nothing behind, and may crash. Earlier calls must not have run backward or made process groups."""
        return self._ask(True, function, args, timeout)

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, in_fork: bool, function: Callable[..., Any], args: tuple[Any, ...], timeout: float) -> Any:
        self._connection.send((in_fork, sys.path, pickle.dumps((function, args))))
        if not self._connection.poll(timeout):
            self.close()
            raise TimeoutError(f"the process on the null GPU gave no answer in {timeout:g} s")
        try:
            value, trace = self._connection.recv()
        except EOFError:
            self.close()
            raise _death(self._process.returncode) from None
        if trace is not None:
            raise value from ChildTraceback(trace)
        return value


def _serve(descriptor: int) -> NoReturn:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    threading.Thread(target=_end_with_the_caller, args=(descriptor,), daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            in_fork, sys.path[:], request = connection.recv()
            connection.send_bytes(_answer_in_fork(request) if in_fork else _answer(request))
    os._exit(0)


def _end_with_the_caller(descriptor: int) -> None:
    """This process has a group of its own, which a signal to the caller's does not reach."""
    watch = select.poll()
    watch.register(descriptor, select.POLLRDHUP)
    watch.poll()
    os.killpg(os.getpid(), signal.SIGKILL)


def _answer(request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
        return pickle.dumps((function(*args), None))
    except BaseException as error:
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(f"{type(error).__name__}: {error}")
        return pickle.dumps((portable, traceback.format_exc()))
    finally:
        sys.stdout.flush()


def _answer_in_fork(request: bytes) -> bytes:
    receiver, sender = Pipe(duplex=False)
    if not (child := os.fork()):
        sender.send_bytes(_answer(request))
        os._exit(0)
    sender.close()
    with receiver:
        try:
            answer = receiver.recv_bytes()
        except EOFError:
            answer = None
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return answer or pickle.dumps((_death(status), "its own words are in the captured output"))


def _death(status: int) -> RuntimeError:
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return RuntimeError(f"the process on the null GPU ended with {cause}")
