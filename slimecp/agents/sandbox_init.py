"""The first process of a `LocalSandbox`. It runs the host's commands, and holds them to their limits.

The system's Python (3.8 or later) runs this text, without the project. The host writes a JSON line to start or to end a
command, and reads one when it has ended. When this process exits, the kernel ends all others in the sandbox.
"""

from __future__ import annotations

import binascii
import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import sys
import time

_TIMED_OUT, _CANNOT_RUN = -1, 126
_WATCH_SECONDS = 0.05
_BLOCK = 2**20
_INODE_BYTES = 1024  # of the kernel's memory, which a tmpfs does not count in its size
_PR_SET_DUMPABLE = 4


class Output:
    """Keeps the start and the end of a pipe's bytes."""

    def __init__(self, pipe: int, limit: int) -> None:
        self.pipe, self.is_open = pipe, True
        self._limit, self._kept, self._dropped = limit, bytearray(), 0

    def read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            block = os.read(self.pipe, _BLOCK)
            self.is_open = bool(block)
            self._kept += block
        if len(self._kept) > 2 * self._limit:
            self._trim()

    def text(self) -> str:
        self._trim()
        half, gap = self._limit // 2, b"\n[%d bytes left out]\n" % self._dropped if self._dropped else b""
        return (self._kept[:half] + gap + self._kept[half:]).decode(errors="replace")

    def _trim(self) -> None:
        half, excess = self._limit // 2, max(0, len(self._kept) - self._limit)
        del self._kept[half : half + excess]
        self._dropped += excess


class Command:
    def __init__(self, request: dict, limits: dict) -> None:
        self.number, self.deadline, self.timed_out = request["number"], time.monotonic() + request["timeout"], False
        (their_in, self.stdin), (out, their_out), (err, their_err) = os.pipe(), os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            _become(request, (their_in, their_out, their_err), limits)
        for theirs, ours in ((their_in, self.stdin), (their_out, out), (their_err, err)):
            os.close(theirs)
            os.set_blocking(ours, False)
        self.outputs = [Output(pipe, limits["output"]) for pipe in (out, err)]
        self.unsent: memoryview | None = memoryview(binascii.a2b_base64(request["stdin"]))

    def feed(self) -> None:
        assert self.unsent is not None
        try:
            self.unsent = self.unsent[os.write(self.stdin, self.unsent[:_BLOCK]) :] or None
        except BlockingIOError:
            return
        except BrokenPipeError:
            self.unsent = None
        if self.unsent is None:
            os.close(self.stdin)

    def time_out(self) -> None:
        self.timed_out = True
        _kill(self.pid)  # which may not have made its group yet
        _kill(-self.pid)

    def result(self, status: int) -> dict:
        """What it left in the background runs on, but is not waited for."""
        for output in self.outputs:
            output.read()
            os.close(output.pipe)
        if self.unsent is not None:
            os.close(self.stdin)
        code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        texts = [output.text() for output in self.outputs]
        return {"number": self.number, "result": [_TIMED_OUT if self.timed_out else code, *texts]}


def _become(request: dict, pipes: tuple[int, int, int], limits: dict) -> None:
    try:
        os.setsid()
        for number, pipe in enumerate(pipes):
            os.dup2(pipe, number)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        for kind, most in (
            (resource.RLIMIT_DATA, limits["memory"]),  # not the address space, of which Node and Java reserve plenty
            (resource.RLIMIT_NPROC, limits["processes"] + 1),
            (resource.RLIMIT_NOFILE, 1024),
            (resource.RLIMIT_CORE, 0),
        ):
            hard = resource.getrlimit(kind)[1]
            most = most if hard == resource.RLIM_INFINITY else min(most, hard)
            resource.setrlimit(kind, (most, most))
        os.execve("/bin/bash", ["bash", "-c", request["cmd"]], {**os.environ, **request["env"]})
    except Exception as error:
        os.write(2, f"{error}\n".encode())
    finally:
        os._exit(_CANNOT_RUN)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _bytes_in(path: str, fields: tuple[bytes, ...]) -> int:
    try:
        with open(path, "rb") as lines:
            return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(fields))
    except OSError:
        return 0


def _resident(pid: int) -> int:
    return _bytes_in(f"/proc/{pid}/status", (b"RssAnon:", b"RssShmem:", b"VmSwap:"))


def _hold_memory(limit: int) -> None:
    """The kernel limits each process. If together they pass the limit, the largest is killed."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]
    sizes = {pid: _resident(pid) for pid in pids}
    limit -= _INODE_BYTES * sum(each.f_files - each.f_ffree for each in map(os.statvfs, ("/", "/dev/shm")))
    if sum(sizes.values()) > limit:  # that counted the pages that forks share many times, but this is slow
        for pid in pids:
            shares = _bytes_in(f"/proc/{pid}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:"))
            sizes[pid] = shares or _resident(pid)
    while sizes and sum(sizes.values()) > limit:
        largest = max(sizes, key=sizes.__getitem__)
        _kill(largest)
        del sizes[largest]


def _tell(message: dict) -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
    sys.stdout.buffer.flush()


def _reap(commands: dict[int, Command]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in commands:
                _tell(commands.pop(ended[0]).result(ended[1]))


def _obey(request: dict, commands: dict[int, Command], limits: dict) -> None:
    if "cmd" in request:
        command = Command(request, limits)
        commands[command.pid] = command
    else:
        for command in commands.values():
            if command.number == request["number"]:
                command.time_out()


def _serve(limits: dict, child_ended: int) -> None:
    commands: dict[int, Command] = {}
    unread, end, watched = bytearray(), time.monotonic() + limits["seconds"], 0.0
    while time.monotonic() < end:
        outputs = {each.pipe: each for command in commands.values() for each in command.outputs if each.is_open}
        inputs = {command.stdin: command for command in commands.values() if command.unsent is not None}
        readable, writable, _ = select.select([0, child_ended, *outputs], list(inputs), [], _WATCH_SECONDS)
        for pipe in outputs.keys() & readable:
            outputs[pipe].read()
        for pipe in writable:
            inputs[pipe].feed()
        if 0 in readable:
            if not (block := os.read(0, _BLOCK)):
                return
            unread += block
            if b"\n" in block:
                *lines, unread = unread.split(b"\n")
                for line in lines:
                    _obey(json.loads(line), commands, limits)
        if child_ended in readable:
            os.read(child_ended, _BLOCK)
        _reap(commands)
        if (now := time.monotonic()) > watched + _WATCH_SECONDS:
            watched = now
            _hold_memory(limits["memory"])
            for command in commands.values():
                if now > command.deadline:
                    command.time_out()
    sys.exit(f"its {limits['seconds']:g} s are over")


def main() -> None:
    with open("/proc/self/oom_score_adj", "w") as score:  # a machine that runs short ends these before the trainer
        score.write("1000")
    # Commands have the same user. They can send no signal that has no handler here, nor open this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    child_ended, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    _tell({"ready": True})
    _serve(json.loads(sys.argv[1]), child_ended)


if __name__ == "__main__":
    main()
