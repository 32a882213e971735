"""Gets a teacher's log-probs from an SGLang server. Plugins know it as `slime.rollout.on_policy_distillation`."""

from argparse import Namespace
from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np

from slimecp.errors import JobError
from slimecp.generation import http
from slimecp.generation.samples.rewards import async_rm
from slimecp.hooks.args import complete_args
from slimecp.sample import Sample
from slimecp.system.event_loop import gather_or_cancel


async def reward_func(args: Namespace, sample: Sample | list[Sample], **kwargs: Any) -> Any:
    """The teacher's whole reply, which `post_process_rewards` reads."""
    if isinstance(sample, list):
        return await gather_or_cancel(reward_func(args, each) for each in sample)
    args = complete_args(args)
    request = scoring_request(args.rollout_temperature) | {"input_ids": sample.tokens}
    reply = await http.post(_teacher_url(args, sample), request)
    # Checked here, a bad reply costs one group and not the job.
    if _scored_response(reply, sample)[1] != list(sample.tokens[len(sample.tokens) - sample.response_length :]):
        raise JobError(f"the teacher scored other tokens than the response of sample {sample.index}")
    return reply


def post_process_rewards(args: Namespace, samples: list[Sample], **kwargs: Any) -> tuple[list[float], list[float]]:
    """Fills `teacher_log_probs`. All rewards are 0, so that the teacher is the only signal."""
    import torch

    key = complete_args(args).reward_key
    for sample in samples:
        reply = sample.reward.get(key, sample.reward) if isinstance(sample.reward, Mapping) else None
        if reply is not None:  # else packing names the sample, unless it is masked or a plugin has filled it
            sample.teacher_log_probs = torch.from_numpy(_scored_response(reply, sample)[0])  # type: ignore[assignment]
    return [0.0] * len(samples), [0.0] * len(samples)


async def task_reward(args: Namespace, sample: Sample | list[Sample], **kwargs: Any) -> Any:
    """The grade that --rm-type gives, whatever --custom-rm-path is. Evaluations get it in the teacher's place."""
    if isinstance(sample, list):
        return await gather_or_cancel(task_reward(args, each) for each in sample)
    args, sample = copy(args), copy(sample)
    args.custom_rm_path = sample.custom_rm_path = None
    return await async_rm(args, sample)


def scoring_request(temperature: float) -> dict[str, Any]:
    return {
        "sampling_params": {"temperature": temperature, "max_new_tokens": 0, "skip_special_tokens": False},
        "return_logprob": True,
        "logprob_start_len": 0,
    }


def teacher_urls(args: Namespace) -> dict[str, str]:
    named = dict(pair.split("=", 1) for pair in args.opd_teacher_urls or ())
    return ({"default": args.rm_url} if args.rm_url else {}) | named


def _teacher_url(args: Namespace, sample: Sample) -> str:
    urls = teacher_urls(args)
    chosen = (sample.metadata or {}).get("opd_teacher") if args.opd_teacher_urls else None
    name = "default" if chosen is None else str(chosen)
    if name not in urls:
        raise JobError(f"sample {sample.index} needs the teacher {name!r}, but the teachers are {list(urls)}")
    router = (args.sglang_model_routers or {}).get(urls[name])  # a frozen model's name may stand for its address
    return http.router_url(*router) if router else urls[name]


def _scored_response(reply: Any, sample: Sample) -> tuple[np.ndarray, list[int]]:
    """Each item is [log-prob, token, text]. The first token has no log-prob, and is never part of the response."""
    try:
        items = reply["meta_info"]["input_token_logprobs"]
        tail = items[max(len(items) - sample.response_length, 0) :]
        log_probs, tokens = np.array([item[0] for item in tail], np.float32), [item[1] for item in tail]
    except (LookupError, TypeError, ValueError):
        raise JobError(
            f"the teacher's reply for sample {sample.index} has no meta_info.input_token_logprobs: {reply!r:.200}"
        ) from None
    if (scored := int(np.isfinite(log_probs).sum())) < sample.response_length:
        raise JobError(
            f"the teacher gave finite log-probs for {scored} of the {sample.response_length} response tokens "
            f"of sample {sample.index}"
        )
    return log_probs, tokens
