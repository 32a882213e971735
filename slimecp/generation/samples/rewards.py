"""Scores samples with the user's reward function or a built-in grader."""

import asyncio
import inspect
import random
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from slimecp.errors import UsageError
from slimecp.generation import http
from slimecp.graders import dapo, gpqa, ifbench
from slimecp.graders.f1 import f1_score
from slimecp.graders.labels import accepted_answers
from slimecp.graders.math import answers as math_answers
from slimecp.graders.math import checker as math_checker
from slimecp.graders.stop_tokens import graded_text
from slimecp.hooks.args import complete_args
from slimecp.hooks.loading import load_hook
from slimecp.sample import Sample
from slimecp.system.event_loop import gather_or_cancel

_BOXED = "boxed_"
_REMOTE_DEADLINE_SECONDS = 120.0
_GRADERS: dict[str, Callable[[str, Sample], Any]] = {
    "math": lambda response, sample: int(math_answers.grade_boxed(response, sample.label)),
    "deepscaler": lambda response, sample: int(math_answers.grade_after_thinking(response, sample.label)),
    "dapo": lambda response, sample: dapo.compute_score(response, sample.label),
    "f1": lambda response, sample: f1_score(response, sample.label),
    "gpqa": lambda response, sample: gpqa.grade(response, sample.label, sample.metadata),
    "ifbench": lambda response, sample: ifbench.compute_ifbench_reward(response, sample.label, sample.metadata),
    "random": lambda response, sample: random.randint(0, 1),
}
# Not the loop's default pool, where slow answers would hold up aborts and plugins' own threads.
_grading_threads = ThreadPoolExecutor(math_checker.WORKERS, thread_name_prefix="grader")


async def async_rm(args: Namespace, sample: Sample, **kwargs: Any) -> Any:
    args = complete_args(args)
    if path := _custom_path(args, sample):
        return await _call_custom(path, args, sample, **kwargs)
    rm_type = rm_type_of(args, sample.metadata)
    name = grader_name(rm_type)
    if name == "remote_rm":
        return await remote_rm(args, sample)
    return await asyncio.get_running_loop().run_in_executor(_grading_threads, _grade, args, rm_type, name, sample)


async def remote_rm(args: Namespace, sample: Sample, max_retries: int = 10) -> Any:
    args = complete_args(args)
    if not args.rm_url:
        raise UsageError("remote_rm needs --rm-url")
    payload = {"prompt": sample.prompt, "response": graded_text(args, sample), "label": sample.label}
    return await http.with_retries(args.rm_url, payload, max_retries, _REMOTE_DEADLINE_SECONDS, service="--rm-url")


async def batched_async_rm(args: Namespace, samples: list[Sample], **kwargs: Any) -> Any:
    """With --custom-rm-path the whole list is scored in one call; without it, each sample by itself."""
    args = complete_args(args)
    own_path = samples[0].custom_rm_path if samples else None
    is_a_sets_own = own_path and samples[0].source and args.group_rm
    if (path := own_path or args.custom_rm_path) and (args.custom_rm_path or is_a_sets_own):
        return await _call_custom(path, args, samples, **kwargs)
    return await gather_or_cancel(async_rm(args, sample, **kwargs) for sample in samples)


def reward_source(args: Namespace, sample: Sample) -> str:
    """What scores this sample, for messages."""
    path = _custom_path(args, sample)
    return f"--custom-rm-path {path}" if path else f"--rm-type {rm_type_of(args, sample.metadata)}"


def rm_type_of(args: Namespace, metadata: Any) -> str:
    own = metadata.get("rm_type") if isinstance(metadata, dict) else None
    return str(own or args.rm_type or "").strip()


def grader_name(rm_type: str) -> str:
    name = rm_type.removeprefix(_BOXED)
    if name == "ifbench":
        ifbench.require_checkers()
    if name in _GRADERS or name == "remote_rm":
        return name
    if not rm_type:
        raise UsageError("nothing scores the samples: give --rm-type or --custom-rm-path")
    raise UsageError(f"--rm-type {rm_type} is unknown; choose {', '.join(_GRADERS)}, remote_rm or boxed_<type>")


def check_label(name: str, label: Any, metadata: dict[str, Any] | None) -> None:
    """Raises UsageError if the grader would score every answer to this label as wrong."""
    if name == "ifbench" and not (metadata and metadata.get("instruction_id_list")):
        raise UsageError("--rm-type ifbench needs `instruction_id_list` in the metadata")
    if name not in _GRADERS or name in ("random", "ifbench"):
        return
    if label is None and not (name == "gpqa" and metadata and metadata.get("correct_letter")):
        raise UsageError(f"--rm-type {name} needs --label-key")
    if name == "gpqa":
        gpqa.check_label(label, metadata)
    else:
        accepted_answers(label)


def _grade(args: Namespace, rm_type: str, name: str, sample: Sample) -> Any:
    if name in ("math", "deepscaler"):  # they read the box alone, whose brace may be the stop text
        response = sample.response
    elif rm_type.startswith(_BOXED):
        response = math_answers.last_boxed(sample.response) or ""
        response = f"Answer: {response}" if name == "dapo" else response
    else:
        response = graded_text(args, sample)
    return _GRADERS[name](response, sample)


def _custom_path(args: Namespace, sample: Sample) -> str | None:
    return sample.custom_rm_path or args.custom_rm_path


async def _call_custom(path: str, *args: Any, **kwargs: Any) -> Any:
    reward = load_hook("custom_rm_path", path).function(*args, **kwargs)
    return await reward if inspect.isawaitable(reward) else reward
