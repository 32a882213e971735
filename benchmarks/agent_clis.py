"""The real Codex and Claude Code command lines, through their harnesses, against an adapter and a scripted model.

    npm install --ignore-scripts --prefix FOLDER @openai/codex @anthropic-ai/claude-code
    python -m benchmarks.agent_clis FOLDER

The adapter and the agents run in a network namespace that has only loopback. Each agent is in a `LocalSandbox`, with an
empty home folder and environment, so every user must be able to read FOLDER. The exit code is 1 if an agent fails.
"""

import argparse
import asyncio
import itertools
import json
import os
import platform
import shlex
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

from benchmarks.tables import table

_INSIDE = "--inside-namespace"
_TURN = "<|im_start|>assistant"
_ARCHITECTURE = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
# The program in its package, and the name and the parameter of its shell tool.
AGENTS = {
    "codex": ("@openai/codex/bin/codex.js", "exec_command", "cmd"),
    "claude": (f"@anthropic-ai/claude-code-linux-{_ARCHITECTURE}/claude", "Bash", "command"),
}


def written_call(name, **arguments):
    fields = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{fields}</function>\n</tool_call>"


def replies(agent, turns):
    """Calls with and without text before them, two at once, one that fails, and then an answer."""
    _, tool, parameter = AGENTS[agent]

    def shell(command):
        return written_call(tool, **{parameter: command})

    steps = [shell(f"echo {turn} | tee -a log") for turn in range(turns)]
    bodies = [f"I will start.\n\n{shell('cd /work && echo $((6 * 7))th')}\n{shell('ls missing')}"]
    if agent == "claude":  # it tidies the arguments of these
        bodies += [written_call("Write", file_path="/work/log", content="first  \n")]
        bodies += [written_call("Edit", file_path="/work/log", old_string="first", new_string="second ")]
        bodies += [written_call("Read", file_path="/work/log")]
    else:
        bodies += [written_call("goals.get_goal")]  # a tool in a namespace
    return [f"Step {at}.\n</think>\n\n{body}<|im_end|>" for at, body in enumerate([*bodies, *steps, "All done."])]


async def run_agent(agent, packages, template, turns, requests):
    from aiohttp import web

    from harness.agents import agent_tokenizer, served
    from harness.scripted_engine import Reply, ScriptedEngine
    from slimecp.agents.adapters import AnthropicAdapter, OpenAIAdapter
    from slimecp.agents.harness import ClaudeCodeHarness, CodexHarness
    from slimecp.agents.local_sandbox import LocalSandbox
    from slimecp.sample import Sample

    @web.middleware
    async def noting(request, handler):
        with requests.open("a") as file:
            print(json.dumps({"agent": agent, "path": request.path, "body": await request.text()}), file=file)
        return await handler(request)

    kind, harness = (OpenAIAdapter, CodexHarness()) if agent == "codex" else (AnthropicAdapter, ClaudeCodeHarness())
    tokenizer, script = agent_tokenizer(template), replies(agent, turns)
    engine = ScriptedEngine(tokenizer)
    engine.script = lambda prompt, request: Reply(script[min(prompt.count(_TURN), len(script)) - 1])
    adapter = kind(tokenizer=tokenizer, sglang_url=engine.url)
    adapter.app.middlewares.append(noting)
    adapter.open_session("key")
    node = Path(shutil.which("node")).resolve()
    links = {"node": node, agent: packages / AGENTS[agent][0]}
    with served(adapter) as url:
        async with LocalSandbox(read_only=[packages, node], memory_mib=8192, processes=512) as box:
            await box.exec("mkdir -p /work /usr/local/bin", check=True)
            for name, target in links.items():
                await box.exec(f"ln -s {shlex.quote(str(target))} /usr/local/bin/{name}", check=True)
            options = {"workdir": "/work", "session_id": "key", "adapter_url": url, "time_budget_sec": 200}
            code = await harness.run(box, prompt="Keep a log.", **options)
            _, version, _ = await box.exec(f"{agent} --version")
            log, (_, output, _) = await box.read_file("/work/log"), await box.exec("tail -c 3000 /tmp/.*.out")
        samples = await adapter.finish_session("key", base_sample=Sample(index=0), reward=1)
    engine.close()
    trained = [list(itertools.compress(each.tokens[-each.response_length :], each.loss_mask)) for each in samples]
    used_tools = log.split()[-turns:] == list(map(str, range(turns))) and "42th" in samples[-1].response
    passed = code == 0 and used_tools and list(map(tokenizer.decode, trained)) == ["".join(script)]
    if not passed:
        print(f"The end of {agent}'s output:\n{output}", file=sys.stderr)
    row = {"Agent": agent, "Version": version.strip(), "Exit code": code, "Calls": len(engine.requests)}
    row |= {"Samples": len(samples), "Sampled tokens": sum(each.sampled_token_count for each in samples)}
    return row | {"Trained tokens": sum(map(len, trained)), "Passed": passed}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="npm's prefix")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--template", type=Path, help="Qwen3.5's chat template, in place of a small one like it")
    parser.add_argument("--turns", type=int, default=12, help="the number of plain shell calls")
    parser.add_argument("--requests", type=Path, default=Path(os.devnull), help="a file to add each request to")
    parser.add_argument(_INSIDE, action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for agent in args.agents:
        if not (shutil.which("node") and (args.folder / "node_modules" / AGENTS[agent][0]).exists()):
            parser.error(f"this needs Node.js, and {AGENTS[agent][0]} in {args.folder}/node_modules; see --help")
    if not args.inside_namespace:
        namespace = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
        os.execvp("bwrap", [*namespace, sys.executable, "-m", "benchmarks.agent_clis", *sys.argv[1:], _INSIDE])
    if (interfaces := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        sys.exit(f"The agents may have loopback alone, and here are {interfaces}")

    from harness.agents import XML_TEMPLATE
    from slimecp.agents import bubblewrap, sandbox

    template = args.template.read_text() if args.template else XML_TEMPLATE
    options = args.folder.resolve() / "node_modules", template, args.turns, args.requests
    with (
        mock.patch.object(bubblewrap, "NAMESPACES", (*bubblewrap.NAMESPACES, "--share-net")),  # the adapter's
        mock.patch.object(sandbox, "POLL_SECONDS", 0.5),
    ):
        rows = [asyncio.run(run_agent(agent, *options)) for agent in args.agents]
    print(table(rows))
    sys.exit(not all(row["Passed"] for row in rows))


if __name__ == "__main__":
    main()
