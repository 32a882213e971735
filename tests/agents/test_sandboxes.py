"""Sandboxes and harnesses, against a stand-in for the `e2b` package that runs only `exec_and_wait`'s commands."""

import asyncio
import shlex
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest

from slimecp.agents import e2b_sandbox, sandbox
from slimecp.agents.e2b_sandbox import E2BSandbox
from slimecp.agents.harness import ClaudeCodeHarness, CodexHarness
from slimecp.errors import UsageError


class Remote:
    """Its /tmp is a folder of the test's. Unless `runs`, it only notes what it is asked."""

    sandbox_id = "box"

    def __init__(self, folder):
        self.commands = self.files = self
        self.folder, self.runs, self.failures, self.asked, self.written, self.killed = folder, False, 0, [], {}, False

    def local(self, text):
        return text.replace("/tmp/.", f"{self.folder}/.")

    async def create(self, **options):
        self.options = options
        return self

    async def kill(self):
        self.killed = True

    async def run(self, cmd, user, envs, timeout):
        self.asked.append((cmd, user, envs))
        if self.failures:
            self.failures -= 1
            raise ConnectionError
        if not self.runs:
            return types.SimpleNamespace(exit_code=0, stdout="0", stderr="")
        done = subprocess.run(["bash", "-c", self.local(cmd)], capture_output=True, text=True)
        result = Exception()
        vars(result).update(exit_code=done.returncode, stdout=done.stdout, stderr=done.stderr)
        if done.returncode:
            raise result
        return result

    async def write(self, path, data, user):
        self.written[path] = data
        if self.runs:
            Path(self.local(path)).write_text(self.local(data))

    async def read(self, path, user):
        return Path(self.local(path)).read_text()


@pytest.fixture
def remote(tmp_path, monkeypatch):
    remote = Remote(tmp_path)
    monkeypatch.setitem(sys.modules, "e2b", types.SimpleNamespace(AsyncSandbox=remote))
    monkeypatch.setenv("SLIME_AGENT_SANDBOX_IMAGE_METADATA_KEY", "mine/image")
    monkeypatch.setattr(sandbox, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(e2b_sandbox, "FIRST_WAIT_SECONDS", 0)
    return remote


def within(work):
    async def enter():
        async with E2BSandbox("python:3") as box:
            return await work(box)

    return asyncio.run(enter())


@pytest.mark.parametrize(
    ("cmd", "wanted", "expected"),
    [
        ('basename "$PWD"', True, (0, "a b\n")),
        ("echo x", False, (0, "")),
        ("printf %0600d 7; exit 3", False, (3, "7".zfill(512))),
    ],
)
def test_a_detached_command_gives_its_code_and_output(remote, tmp_path, cmd, wanted, expected):
    remote.runs = True
    (tmp_path / "a b").mkdir()
    options = {"time_budget_sec": 60, "tag": "t", "workdir": str(tmp_path / "a b"), "want_output": wanted}
    assert within(lambda box: sandbox.exec_and_wait(box, cmd=cmd, **options)) == expected
    assert (remote.options, remote.killed) == (
        {"timeout": 3600, "metadata": {"mine/image": "python:3", "mine/size": "md"}},
        True,
    )


def test_a_command_that_outlasts_its_budget_is_ended(remote, tmp_path):
    remote.runs = True
    assert within(lambda box: sandbox.exec_and_wait(box, cmd="sleep 20", time_budget_sec=0.5, tag="t")) == (-1, "")
    assert remote.asked[-2][0].startswith("kill")


def test_only_idempotent_calls_are_retried(remote):
    remote.failures = 5
    assert within(lambda box: box.exec("true")) == (0, "0", "")
    remote.failures = 1
    with pytest.raises(ConnectionError):
        within(lambda box: box.exec("true", idempotent=False))
    assert within(lambda box: box.read_file("/tmp/.missing")) == ""


@pytest.mark.parametrize(
    ("kind", "prefix", "key"),
    [(ClaudeCodeHarness, "CC", "ANTHROPIC_AUTH_TOKEN"), (CodexHarness, "CODEX", "OPENAI_API_KEY")],
)
def test_a_harness_points_its_agent_at_the_adapter_and_the_prompt_stays_text(remote, monkeypatch, kind, prefix, key):
    monkeypatch.setenv(f"SLIME_AGENT_{prefix}_EXTRA_ARGS", "--note 'a b'")
    monkeypatch.setenv(f"SLIME_AGENT_{prefix}_EXTRA_ENVS", '{"MINE": 1}')
    prompt = "--fix $(it); 'now'"
    options = {"workdir": "/w", "session_id": "s", "adapter_url": "http://127.0.0.1:9", "time_budget_sec": 60}
    assert (kind() is kind(), within(lambda box: kind().run(box, prompt=prompt, **options))) == (True, 0)
    script = next(text for path, text in remote.written.items() if path.endswith(".sh"))
    assert shlex.split(script.splitlines()[3])[-4:] == ["--note", "a b", "--", prompt]
    _, user, variables = next(asked for asked in remote.asked if asked[0].startswith("setsid"))
    assert (user, variables[key], variables["MINE"]) == ("agent", "s", "1")
    if kind is CodexHarness:
        config = tomllib.loads(remote.written["/home/agent/.codex/config.toml"])
        provider = config["model_providers"]["slime"]
        assert (provider["base_url"], provider["wire_api"]) == ("http://127.0.0.1:9/v1", "responses")
    with pytest.raises(UsageError, match="SLIME_AGENT_NODE_TARBALL"):
        within(kind().install_cli)
