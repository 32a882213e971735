"""Rewards a Python program for passing its tests, which run in a local sandbox.

--apply-chat-template --label-key tests --custom-rm-path rollout.code_tests.reward

A row's label is a list of tests, such as [{"input": "2 3", "output": "5"}]. The program reads the input and prints the
output. The right output never enters the sandbox and is compared here, so there is no verdict for a program to fake.
--custom-config-path may set `test_seconds` (10) and `test_memory_mib` (1024).
"""

import asyncio
import functools
import json
import os
import re
from argparse import Namespace
from typing import Any

from slime.agent.sandbox import LocalSandbox, SandboxEnded
from slime.utils.types import Sample

_BLOCK = re.compile(r"^```(\w*)[ \t\r]*\n(.*?)(^```|\Z)", re.DOTALL | re.MULTILINE)


async def reward(args: Namespace, sample: Sample, **kwargs: Any) -> float:
    """1 if the answer's last Python block passes every test, and else 0."""
    tests, program = tests_of(sample.label), program_in(sample.response)
    if program is None or sample.status is Sample.Status.TRUNCATED:  # which may be a draft, in unfinished reasoning
        return 0.0
    seconds, memory = getattr(args, "test_seconds", 10), getattr(args, "test_memory_mib", 1024)
    async with _cores(asyncio.get_running_loop()), LocalSandbox(memory_mib=memory) as sandbox:
        await sandbox.write_file("main.py", program)
        try:
            for test in tests:
                code, output, _ = await sandbox.exec("python3 main.py", stdin=test["input"], timeout=seconds)
                if code or output.split() != test["output"].split():
                    return 0.0
        except SandboxEnded:
            return 0.0
    return 1.0


def program_in(response: str) -> str | None:
    blocks = _BLOCK.findall(response.rpartition("</think>")[2].lstrip())
    programs = [code for language, code, closed in blocks if closed and language.lower() in ("python", "python3", "py")]
    programs = programs or [code for language, code, closed in blocks if closed and not language]
    return programs[-1] if programs else None


def tests_of(label: Any) -> list[dict[str, str]]:
    """The list may be stored as JSON text."""
    try:
        tests = json.loads(label) if isinstance(label, str) else label
        if all(isinstance(test[key], str) for test in tests for key in ("input", "output")) and any(
            test["output"].strip() for test in tests
        ):
            return tests
    except (ValueError, TypeError, KeyError):
        pass
    wanted = "a list of tests with an `input` and an `output` as text, and some output"
    raise ValueError(f"the label {label!r:.200} is not {wanted}; is --label-key right?")


@functools.cache
def _cores(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """With more programs than cores, right ones would run out of time. Half of the cores are left to the job."""
    return asyncio.Semaphore(max(1, len(os.sched_getaffinity(0)) // 2))
