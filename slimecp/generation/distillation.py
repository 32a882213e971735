"""Gets a teacher's log-probs from an SGLang server. Plugins know it as `slime.rollout.on_policy_distillation`."""

from argparse import Namespace
from bisect import bisect_left
from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np

from slimecp.data.settings import tokenizer_of
from slimecp.errors import JobError
from slimecp.generation import http
from slimecp.generation.samples.rewards import async_rm
from slimecp.hooks.args import complete_args
from slimecp.images.decoding import data_uri, off_the_loop
from slimecp.images.format import TAG, Marks, job_format
from slimecp.images.requests import mended
from slimecp.sample import Sample
from slimecp.system.event_loop import gather_or_cancel


async def reward_func(args: Namespace, sample: Sample | list[Sample], **kwargs: Any) -> Any:
    """The teacher's whole reply, which `post_process_rewards` reads."""
    if isinstance(sample, list):
        return await gather_or_cancel(reward_func(args, each) for each in sample)
    args = complete_args(args)
    request = scoring_request(args.rollout_temperature) | {"input_ids": sample.tokens}
    if sample.image_spans and (form := job_format(args)):
        reply = await _score_with_images(args, sample, request, form.marks)
    else:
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


async def _score_with_images(args: Namespace, sample: Sample, request: dict[str, Any], marks: Marks) -> Any:
    """From a token on that no engine can read beside images, the response is masked, and the reply is filled up."""
    length = _readable_length(args, sample, marks)
    spans = [span for span in sample.image_spans or () if span.stop < length]
    uris = await off_the_loop(lambda: [data_uri(span.image) for span in spans])
    request = request | {"input_ids": sample.tokens[:length], "image_data": uris}
    reply = await http.post(_teacher_url(args, sample), mended(request, marks))
    items = reply.get("meta_info", {}).get("input_token_logprobs") if isinstance(reply, dict) else None
    if isinstance(items, list) and len(items) == length:
        for span in spans:  # SGLang gives these the id 0
            items[span.start : span.stop] = [[0.0, marks.pad, None]] * span.tokens
        items += [[0.0, token, None] for token in sample.tokens[length:]]
    if unread := min(len(sample.tokens) - length, sample.response_length):
        mask = [1] * sample.response_length if sample.loss_mask is None else list(sample.loss_mask)
        sample.loss_mask = mask[:-unread] + [0] * unread
    return reply


def _readable_length(args: Namespace, sample: Sample, marks: Marks) -> int:
    tokens = np.asarray(sample.tokens)
    is_stray = np.isin(tokens, (marks.pad, marks.video_pad))
    for span in sample.image_spans or ():
        is_stray[span.start : span.stop] = False
    length = int(is_stray.argmax()) if is_stray.any() else len(tokens)
    if TAG not in sample.response:
        return length
    decode = tokenizer_of(args).decode
    return bisect_left(range(1, length + 1), True, key=lambda count: TAG in decode(tokens[:count].tolist()))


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
