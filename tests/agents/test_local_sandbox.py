"""The local sandbox, on the real bubblewrap."""

import asyncio
import errno
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from harness.sandboxes import bubblewrap
from slimecp.agents import local_sandbox, sandbox
from slimecp.agents.local_sandbox import LocalSandbox, SandboxEnded
from slimecp.errors import UsageError

__all__ = ["bubblewrap"]
pytestmark = pytest.mark.usefixtures("bubblewrap")


def within(work, **limits):
    async def enter():
        async with LocalSandbox(**limits) as box:
            return await work(box)

    return asyncio.run(enter())


def run(cmd, **limits):
    return within(lambda box: box.exec(cmd), **limits)


def python(source):
    return f"python3 -I -S -c {shlex.quote(source)}"


def named(name):
    return [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [""])[0] == name]


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


def test_files_and_background_work_last_from_one_command_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(local_sandbox, "_PIECE_BYTES", 100_000)
    text = "é\n" * 100_000
    (tmp_path / "long").write_text(text)

    async def work(box):
        assert isinstance(box, sandbox.Sandbox)
        await box.write_file("/work/$(a) b", tmp_path / "long")
        await sandbox.ensure_agent_user(box, "/work")
        assert [await box.read_file(path) for path in ("/work/$(a) b", "/missing", "/dev/zero")] == [text, "", ""]
        assert await box.exec("cat; echo $A > /dev/stderr; exit 3", stdin="in", env={"A": "b"}) == (3, "in", "b\n")
        assert await box.exec("sleep 600 & echo on", stdin=text) == (0, "on\n", "")
        with pytest.raises(RuntimeError, match="exited with 1"):
            await box.exec("false", check=True)
        await box.exec("mkfifo pipe")
        assert (await asyncio.gather(box.exec("cat pipe"), box.exec("echo both > pipe")))[0] == (0, "both\n", "")
        options = {"time_budget_sec": 120, "tag": "t", "workdir": "/work", "want_output": True}
        assert await sandbox.exec_and_wait(box, cmd="ls", **options) == (0, "$(a) b\n")

    within(work)


def test_it_sees_nothing_of_the_users(monkeypatch):
    monkeypatch.setenv("MY_KEY", "made-up")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        for name in ("shown", "hidden"):
            Path(folder, name).write_text(name)
            Path(folder, name).chmod(0o666)

        async def work(box):
            assert (await box.exec(f"cat {folder}/*"))[1] == "shown"
            assert "Read-only" in (await box.exec(f"echo x > {folder}/shown"))[2]
            assert (await box.exec(f"test -e {shlex.quote(__file__)}"))[0] == 1
            assert "made-up" not in (await box.exec("env; cat /proc/*/environ /proc/*/cmdline"))[1]
            assert (await box.exec("echo /proc/[0-9]*"))[1].count("/proc/") == 2
            await box.exec("kill -INT 1; kill -KILL 1")  # which the next command shows to have had no effect
            assert (await box.exec("ls /proc/1/fd/"))[0] != 0
            assert (await box.exec("cat /proc/self/oom_score_adj"))[1] == "1000\n"

        within(work, read_only=[f"{folder}/shown"])


def test_it_has_only_a_loopback_of_its_own():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket; print(socket.socket().connect_ex({server.getsockname()}))"
        assert run(f"{python(source)}; tail -n +2 /proc/net/route") == (0, f"{errno.ECONNREFUSED}\n", "")


def test_a_command_ends_at_its_time_limit_and_the_sandbox_at_its_own():
    async def work(box):
        assert (await box.exec("sleep 600 | sleep 600", timeout=0.2))[0] == -1
        assert (await box.exec("while grep -qs '^sleep' /proc/*/comm; do :; done"))[0] == 0

    within(work)
    with pytest.raises(SandboxEnded, match=r"0\.2 s are over"):
        run("sleep 600", timeout=0.2)


def test_memory_is_limited_for_each_process_and_for_all():
    hold = "import time; held = b'x' * (40 << 20); time.sleep(600)"
    shared = "import os, time; held = b'x' * (30 << 20); time.sleep(0.3 if os.fork() and os.fork() else 600)"

    async def work(box):
        assert "MemoryError" in (await box.exec(python("b'x' * (100 << 20)")))[2]
        assert "not implemented" in (await box.exec(python("import os; os.memfd_create('uncounted')")))[2]
        assert (await box.exec(f"{python(hold)} & {python(hold)} & wait -n"))[0] == 137

    within(work, memory_mib=64)
    # Forks count their common pages once, so both children live on, beside the first process.
    assert run(f"{python(shared)} && grep -l ^python /proc/[0-9]*/comm | wc -l", memory_mib=64)[1] == "3\n"


def test_processes_are_limited():
    source = "import os, time\nfor count in range(30):\n  print(count, flush=True)\n  os.fork() or time.sleep(600)"
    _, counts, complaint = run(python(source), processes=8)
    assert (counts.split()[-1], "BlockingIOError" in complaint) == ("7", True)


def test_the_disk_is_limited():
    async def work(box):
        for folder in ("/tmp", "/dev/shm", "/dev", "/usr/lib"):
            complaint = (await box.exec(f"head -c 2M /dev/zero > {folder}/large"))[2]
            assert "No space" in complaint or "Read-only" in complaint or "denied" in complaint, folder
        with pytest.raises(RuntimeError, match="No space"):
            await box.write_file("more", "x" * 10_000)
        assert (await box.exec("unshare --user true"))[0] == 1

    within(work, disk_mib=1)


def test_long_output_keeps_its_start_and_its_end():
    code, output, _ = run("echo first; head -c 5M /dev/zero; echo final", output_mib=1 / 1024)
    assert (code, output) == (0, f"first\n{'\0' * 506}\n[{5 * 2**20 - 1012} bytes left out]\n{'\0' * 506}final\n")


@pytest.mark.parametrize("ending", ["exit", "cancellation"])
def test_no_process_is_left(ending):
    name = uuid.uuid4().hex

    async def episode(leave):
        async with LocalSandbox() as box:
            await box.exec(f"setsid bash -c 'trap \"\" TERM HUP; exec -a {name} sleep 600' &")
            await (leave.wait() if ending == "exit" else box.exec("sleep 600", timeout=600))

    async def main():
        task = asyncio.create_task(episode(leave := asyncio.Event()))
        await until(lambda: named(name))
        leave.set() if ending == "exit" else task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), named(name)) == (ending == "cancellation", [])

    asyncio.run(main())


def test_a_cancelled_command_ends_and_the_sandbox_goes_on():
    name = uuid.uuid4().hex

    async def work(box):
        command = asyncio.create_task(box.exec(f"exec -a {name} sleep 600", timeout=600))
        await until(lambda: named(name))
        command.cancel()
        await until(lambda: not named(name))
        assert await box.exec("echo on") == (0, "on\n", "")

    within(work)


def test_a_cancelled_start_leaves_nothing():
    async def main():
        box = LocalSandbox()
        start = asyncio.create_task(box.__aenter__())
        await asyncio.sleep(0)
        start.cancel()
        await asyncio.wait([start])
        assert (start.cancelled(), box._process.returncode is not None) == (True, True)

    asyncio.run(main())


def test_a_killed_job_leaves_no_process():
    name = uuid.uuid4().hex
    source = (
        "import asyncio\nfrom slimecp.agents.local_sandbox import LocalSandbox\nasync def main():\n"
        f"  async with LocalSandbox() as box:\n    await box.exec('exec -a {name} sleep 600', timeout=600)\n"
        "asyncio.run(main())"
    )
    with subprocess.Popen([sys.executable, "-c", source], cwd=Path(__file__).parents[2]) as job:
        try:
            asyncio.run(until(lambda: named(name)))
        finally:
            job.kill()
    asyncio.run(until(lambda: not named(name)))


def test_what_keeps_it_from_starting_is_named(monkeypatch, tmp_path):
    for limits, cause in [({"disk_mib": 0}, "disk_mib must be"), ({"read_only": [tmp_path / "no"]}, "does not exist")]:
        with pytest.raises(UsageError, match=cause):
            LocalSandbox(**limits)
    monkeypatch.setattr("slimecp.agents.bubblewrap.NAMESPACES", ["--from-a-later-release"])
    with pytest.raises(UsageError, match=r"could not start: .*--from-a-later-release"):
        run("true")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="install bubblewrap"):
        run("true")
