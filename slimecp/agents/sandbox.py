"""What a harness needs of the sandbox that an agent works in, and long commands inside one."""

import asyncio
import shlex
import time
import uuid
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

type ExecResult = tuple[int, str, str]  # exit code, stdout, stderr
type FileContent = str | bytes | Path  # a path is on this host

AGENT_USER = "agent"
POLL_SECONDS = 5.0
TIMED_OUT = -1
_TAIL_BYTES = 512


@runtime_checkable
class Sandbox(Protocol):
    sandbox_id: str

    async def __aenter__(self) -> "Sandbox": ...

    async def __aexit__(self, *exception: Any) -> None: ...

    async def exec(
        self,
        cmd: str,
        *,
        user: str = "root",
        env: dict[str, str] | None = None,
        timeout: float = 120,
        check: bool = False,
        idempotent: bool = True,
    ) -> ExecResult: ...

    async def write_file(self, path: str, content: FileContent, *, user: str = "root") -> None: ...

    async def read_file(self, path: str, *, user: str = "root") -> str: ...


async def exec_and_wait(
    sb: Sandbox,
    *,
    cmd: str,
    time_budget_sec: float,
    tag: str,
    user: str = "root",
    env: dict[str, str] | None = None,
    workdir: str | None = None,
    out_file: str | None = None,
    want_output: bool = False,
) -> tuple[int, str]:
    """Detached and polled, since a connection to a sandbox does not last as long as an agent's run.

    The output is empty unless it is wanted, or the command failed, when it is the end of it.
    """
    stem = f"/tmp/.{tag}.{uuid.uuid4().hex[:12]}"
    out_file = out_file or f"{stem}.out"
    script, done, pid, output = (shlex.quote(path) for path in (f"{stem}.sh", f"{stem}.done", f"{stem}.pid", out_file))
    enter = f"cd {shlex.quote(workdir)} || exit\n" if workdir else ""
    await sb.write_file(
        f"{stem}.sh", f"echo $$ > {pid}\n(\n{enter}{cmd}\n) > {output} 2>&1\necho $? > {done}\n", user=user
    )
    launch = f"setsid bash {script} < /dev/null > /dev/null 2>&1 &"
    await sb.exec(launch, user=user, env=env, timeout=30, check=True, idempotent=False)
    code, deadline = TIMED_OUT, time.monotonic() + time_budget_sec
    while code == TIMED_OUT and (left := deadline - time.monotonic()) > 0:
        await asyncio.sleep(min(POLL_SECONDS, left))
        _, text, _ = await sb.exec(f"cat {done}", user=user, timeout=15)
        code = int(text) if text.strip().isdigit() else TIMED_OUT
    if code == TIMED_OUT:  # or it would go on changing what is about to be graded
        await sb.exec(f'kill -KILL -- "-$(cat {pid})"', user=user, timeout=15)
    if want_output:
        return code, await sb.read_file(out_file, user=user)
    return code, (await sb.exec(f"tail -c {_TAIL_BYTES} {output}", user=user, timeout=15))[1] if code else ""


async def ensure_agent_user(sb: Sandbox, workdir: str) -> None:
    """Agents' command lines refuse to run unattended as root."""
    create = f"(id {AGENT_USER} > /dev/null 2>&1 || useradd -m -s /bin/bash {AGENT_USER})"
    own = f"chown -R {AGENT_USER}:{AGENT_USER} /home/{AGENT_USER} {shlex.quote(workdir)}"
    await sb.exec(f"{create} && {own}", user="root", timeout=300, check=True)
