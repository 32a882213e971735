"""A `Sandbox` on this machine, on bubblewrap: no network, none of the user's files, and limits on what it may use."""

import asyncio
import base64
import io
import itertools
import json
import shlex
import socket
import time
import uuid
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from slimecp.agents import bubblewrap
from slimecp.agents.sandbox import ExecResult, FileContent
from slimecp.errors import UsageError

_INIT = Path(__file__).with_name("sandbox_init.py").read_text()
_MIB = 2**20
_PIECE_BYTES = 8 * _MIB
_GRACE_SECONDS = 60.0  # for the sandbox's first process, which keeps the time limits itself
_END_SECONDS = 10.0


class SandboxEnded(RuntimeError):
    """Its time is over, or what ran in it broke it."""


class LocalSandbox:
    """It has one user, whatever `user` says. Its files are in memory, and end with it, as its processes do."""

    _writer: asyncio.StreamWriter

    def __init__(
        self,
        *,
        timeout: float = 3600,
        memory_mib: float = 1024,
        disk_mib: float = 256,
        output_mib: float = 4,
        processes: int = 64,
        read_only: Sequence[str | Path] = (),
    ) -> None:
        sizes = {"memory_mib": memory_mib, "disk_mib": disk_mib, "output_mib": output_mib}
        for name, value in {"timeout": timeout, "processes": processes, **sizes}.items():
            if not (isinstance(value, int | float) and 0 < value < 2**31):
                raise UsageError(f"a sandbox's {name} must be a positive number, not {value!r}")
        self._read_only = [Path(each) for each in ([read_only] if isinstance(read_only, str | Path) else read_only)]
        if missing := [str(path) for path in self._read_only if not path.exists()]:
            raise UsageError(f"a sandbox's read_only names what does not exist: {', '.join(missing)}")
        memory, self._disk, self._output = (max(1, int(size * _MIB)) for size in sizes.values())  # to tmpfs, 0 is all
        self._limits = {"seconds": timeout, "memory": memory, "processes": int(processes), "output": self._output}
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[ExecResult | None]] = {}
        self._listener: asyncio.Task[None] | None = None
        self._cause = ""
        self.sandbox_id = ""

    async def __aenter__(self) -> "LocalSandbox":
        ours, theirs = socket.socketpair()
        with ours, theirs:
            program = ["python3", "-I", "-S", "-c", _INIT, json.dumps(self._limits)]
            self._process = bubblewrap.start(program, theirs, self._disk, self._read_only)
            self._line = ours.dup()
        ready = asyncio.get_running_loop().create_future()
        self._listener, self.sandbox_id = asyncio.create_task(self._listen(ready)), uuid.uuid4().hex
        try:
            await asyncio.wait([ready, self._listener], timeout=_GRACE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await self.__aexit__()
            raise
        if not ready.done():
            await self.__aexit__()
            needs = "bubblewrap 0.8 or later, user namespaces and /usr/bin/python3"
            raise UsageError(f"LocalSandbox could not start: {self._cause}. It needs {needs}")
        return self

    async def __aexit__(self, *exception: Any) -> None:
        assert self._listener is not None
        self._hang_up()
        await asyncio.shield(self._listener)

    async def exec(
        self,
        cmd: str,
        *,
        user: str = "root",
        env: dict[str, str] | None = None,
        timeout: float = 120,
        check: bool = False,
        idempotent: bool = True,
        stdin: str | bytes = b"",
    ) -> ExecResult:
        """The code is -1 if its time ran out, and 137 if it was killed for memory. Long output loses its middle."""
        number = next(self._numbers)
        request = {"number": number, "cmd": cmd, "env": env or {}, "timeout": float(timeout)}
        self._send(request | {"stdin": base64.b64encode(_as_bytes(stdin)).decode()})
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            result = await asyncio.wait_for(answer, timeout + _GRACE_SECONDS)
        except TimeoutError:
            await self.__aexit__()
            raise SandboxEnded("the sandbox stopped answering, and was ended") from None
        except asyncio.CancelledError:
            if not self._writer.is_closing():
                self._send({"number": number})
            raise
        finally:
            del self._waiting[number]
        if result is None:
            raise SandboxEnded(f"the sandbox has ended: {self._cause}")
        if check and result[0]:
            raise RuntimeError(f"{cmd[:120]!r} exited with {result[0]}: {result[2][-400:]}")
        return result

    async def write_file(self, path: str, content: FileContent, *, user: str = "root") -> None:
        folder, file = shlex.quote(str(PurePosixPath(path).parent)), shlex.quote(path)
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(_as_bytes(content)) as source:
            await self.exec(f"mkdir -p -- {folder} && cat > {file}", stdin=source.read(_PIECE_BYTES), check=True)
            while piece := source.read(_PIECE_BYTES):
                await self.exec(f"cat >> {file}", stdin=piece, check=True)

    async def read_file(self, path: str, *, user: str = "root") -> str:
        """Empty if it cannot be read. It is limited as output is."""
        file = shlex.quote(path)
        code, text, _ = await self.exec(f"[[ -f {file} ]] && cat < {file}")
        return "" if code else text

    def _send(self, request: dict[str, Any]) -> None:
        if self._listener is None:
            raise UsageError("use a sandbox within `async with`")
        if self._listener.done():
            raise SandboxEnded(f"the sandbox has ended: {self._cause}")
        self._writer.write(json.dumps(request).encode() + b"\n")

    def _hang_up(self) -> None:
        """The first process exits on this, even if a fork of ours holds a copy of the socket."""
        if self._line.fileno() >= 0:
            self._line.shutdown(socket.SHUT_RDWR)

    async def _listen(self, ready: asyncio.Future[None]) -> None:
        """For the sandbox's whole life, and until its last process is gone."""
        try:
            longest = 12 * self._output + 2**16  # JSON spells a byte in up to six
            reader, self._writer = await asyncio.open_unix_connection(sock=self._line.dup(), limit=longest)
            try:
                await reader.readuntil()
                ready.set_result(None)
                while True:
                    message = json.loads(await reader.readuntil())
                    if (answer := self._waiting.get(message["number"])) and not answer.done():
                        answer.set_result(tuple(message["result"]))
            except (asyncio.IncompleteReadError, ConnectionError):
                pass
            finally:
                self._writer.transport.abort()
        finally:
            self._hang_up()
            self._line.close()
            await self._wait_until_gone()
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_result(None)

    async def _wait_until_gone(self) -> None:
        deadline, complaints = time.monotonic() + _END_SECONDS, self._process.stderr
        assert complaints is not None
        with complaints:
            while self._process.poll() is None:
                if time.monotonic() > deadline:
                    self._process.kill()
                await asyncio.sleep(0.005)
            lines = complaints.read().decode(errors="replace").splitlines() if self._process.returncode > 0 else []
        self._cause = lines[-1] if lines else "it was killed" if self._process.returncode else "it was closed"


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content
