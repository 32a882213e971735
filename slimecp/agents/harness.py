"""Runs a coding agent's command line in a sandbox, unattended, with an adapter as its model."""

import abc
import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from slimecp.agents.sandbox import AGENT_USER, Sandbox, ensure_agent_user, exec_and_wait
from slimecp.errors import UsageError
from slimecp.generation.state import SingletonMeta

_HOME = f"/home/{AGENT_USER}"
_INSTALL = (
    "mkdir -p /opt/node && tar -xf /tmp/node.tar -C /opt/node --strip-components=1"
    " && ln -sf /opt/node/bin/node /opt/node/bin/npm /opt/node/bin/npx /usr/local/bin/"
    " && npm install --global --prefix /usr/local --no-audit --no-fund /tmp/agent-cli.tgz"
)


class _AbstractSingleton(abc.ABCMeta, SingletonMeta):
    pass


@dataclass(frozen=True)
class HarnessContext:
    workdir: str
    session_id: str  # the agent sends it as its API key
    adapter_url: str
    model_label: str = "slime-actor"  # adapters serve the policy under any name


class BaseHarness(metaclass=_AbstractSingleton):
    @abc.abstractmethod
    async def install_cli(self, sb: Sandbox) -> None: ...

    @abc.abstractmethod
    async def write_config(self, sb: Sandbox, ctx: HarnessContext) -> None: ...

    @abc.abstractmethod
    async def launch_and_wait(self, sb: Sandbox, ctx: HarnessContext, prompt: str, time_budget_sec: float) -> int: ...

    async def run(
        self, sb: Sandbox, *, workdir: str, session_id: str, adapter_url: str, time_budget_sec: float, prompt: str
    ) -> int:
        """The agent's exit code, or -1 if its time ran out. Call `install_cli` first."""
        await ensure_agent_user(sb, workdir)
        ctx = HarnessContext(workdir, session_id, adapter_url)
        await self.write_config(sb, ctx)
        return await self.launch_and_wait(sb, ctx, prompt, time_budget_sec)


class _NodeHarness(BaseHarness):
    """An agent that comes as an npm package."""

    variables: ClassVar[str]  # how the names of its environment variables begin
    program: ClassVar[str]

    @abc.abstractmethod
    def options(self) -> str: ...

    @abc.abstractmethod
    def environment(self, ctx: HarnessContext) -> dict[str, str]: ...

    async def install_cli(self, sb: Sandbox) -> None:
        await sb.write_file("/tmp/node.tar", _tarball("SLIME_AGENT_NODE_TARBALL"), user="root")
        await sb.write_file("/tmp/agent-cli.tgz", _tarball(f"{self.variables}_TARBALL"), user="root")
        await sb.exec(f"{_INSTALL} && {self.program} --version", user="root", timeout=600, check=True)

    async def launch_and_wait(self, sb: Sandbox, ctx: HarnessContext, prompt: str, time_budget_sec: float) -> int:
        more_options = shlex.join(shlex.split(os.environ.get(f"{self.variables}_EXTRA_ARGS", "")))
        more_variables = json.loads(os.environ.get(f"{self.variables}_EXTRA_ENVS") or "{}")
        code, _ = await exec_and_wait(
            sb,
            cmd=f"{self.program} {self.options()} {more_options} -- {shlex.quote(prompt)}",
            time_budget_sec=time_budget_sec,
            tag=self.program,
            user=AGENT_USER,
            env={"HOME": _HOME} | self.environment(ctx) | {name: str(value) for name, value in more_variables.items()},
            workdir=ctx.workdir,
        )
        return code


class ClaudeCodeHarness(_NodeHarness):
    """For `AnthropicAdapter`."""

    variables, program = "SLIME_AGENT_CC", "claude"

    def options(self) -> str:
        return "-p --permission-mode bypassPermissions --output-format stream-json --verbose"

    def environment(self, ctx: HarnessContext) -> dict[str, str]:
        return {
            "ANTHROPIC_BASE_URL": ctx.adapter_url,
            "ANTHROPIC_AUTH_TOKEN": ctx.session_id,
            "ANTHROPIC_MODEL": ctx.model_label,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "ENABLE_TOOL_SEARCH": "false",  # tools that it loads later would change the prompt's start
        }

    async def write_config(self, sb: Sandbox, ctx: HarnessContext) -> None:
        answers = {"hasCompletedOnboarding": True, "bypassPermissionsModeAccepted": True}
        await sb.write_file(f"{_HOME}/.claude.json", json.dumps(answers), user=AGENT_USER)


class CodexHarness(_NodeHarness):
    """For `OpenAIAdapter`."""

    variables, program = "SLIME_AGENT_CODEX", "codex"

    def options(self) -> str:
        return "exec --skip-git-repo-check"

    def environment(self, ctx: HarnessContext) -> dict[str, str]:
        return {"OPENAI_API_KEY": ctx.session_id, "OPENAI_BASE_URL": f"{ctx.adapter_url}/v1"}

    async def write_config(self, sb: Sandbox, ctx: HarnessContext) -> None:
        settings = {
            "model": ctx.model_label,
            "model_provider": "slime",
            "approval_policy": "never",
            "sandbox_mode": "danger-full-access",  # it is inside ours
            "web_search": "disabled",  # a tool that only OpenAI's servers run
            "model_providers.slime.name": "slime",
            "model_providers.slime.base_url": f"{ctx.adapter_url}/v1",
            "model_providers.slime.env_key": "OPENAI_API_KEY",
            "model_providers.slime.wire_api": "responses",
        }
        await sb.exec(f"mkdir -p {_HOME}/.codex", user=AGENT_USER, check=True)
        toml = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        await sb.write_file(f"{_HOME}/.codex/config.toml", toml, user=AGENT_USER)


def _tarball(variable: str) -> Path:
    path = Path(os.environ.get(variable, ""))
    if not path.is_file():
        raise UsageError(f"set {variable} to the path of the tarball to install in the sandbox")
    return path
