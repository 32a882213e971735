"""Generates one sample through the SGLang router."""

import functools
from argparse import Namespace
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np

from slimecp.data.tokenizer import Tokenizer
from slimecp.errors import JobError
from slimecp.generation import http
from slimecp.images import placeholders
from slimecp.images.decoding import data_uri, off_the_loop
from slimecp.images.format import job_format
from slimecp.images.samples import current_images, has_images, pictures_of, set_images
from slimecp.sample import Sample, SampleStatus

type Send = Callable[..., Awaitable[Any]]  # takes a URL, a payload and `headers`, as `http.post` does


def rollout_sampling_params(args: Namespace) -> dict[str, Any]:
    return {
        "temperature": args.rollout_temperature,
        "top_p": args.rollout_top_p,
        "top_k": args.rollout_top_k,
        "max_new_tokens": args.rollout_max_response_len,
        "stop": args.rollout_stop,
        "stop_token_ids": args.rollout_stop_token_ids,
        "skip_special_tokens": args.rollout_skip_special_tokens,
        "no_stop_trim": True,  # the text then matches the tokens, which keep the stop token
        "spaces_between_special_tokens": False,
    }


async def generate(
    args: Namespace,
    tokenizer: Tokenizer,
    sample: Sample,
    sampling_params: Mapping[str, Any],
    max_context: int | None = None,
    evaluation: bool = False,
    send: Send | None = None,
) -> Sample:
    """A sample that already has part of a response continues from there, with what is left of the budget."""
    prompt_ids = None
    if not sample.tokens:
        if not isinstance(sample.prompt, str):
            raise JobError("the prompt is a list of messages; add --apply-chat-template")
        prompt_ids = _encode(tokenizer, sample.prompt)
    image_data = await off_the_loop(_with_images, args, sample, prompt_ids) if has_images(sample) else None
    if prompt_ids is not None and not image_data:
        sample.tokens = list(prompt_ids)
    budget = sampling_params["max_new_tokens"] - sample.response_length
    if max_context:
        budget = min(budget, max_context - len(sample.tokens))
    if budget <= 0:
        sample.status = SampleStatus.TRUNCATED
        return sample
    payload = {
        "input_ids": sample.tokens,
        "sampling_params": {**sampling_params, "max_new_tokens": budget},
        "return_logprob": True,
    }
    if image_data:
        payload["image_data"] = image_data
    held = sample.rollout_routed_experts
    # A sample that goes on keeps the rows that its earlier tokens were sampled with.
    start = {"routed_experts_start_len": 0 if held is None else min(len(held), len(sample.tokens) - 1)}
    if args.use_rollout_routing_replay and not evaluation:
        payload |= {"return_routed_experts": True, **start}
    by_session = args.router_policy == "consistent_hashing"
    headers = {"X-SMG-Routing-Key": sample.session_id} if by_session and sample.session_id else None
    url = http.router_url(args.sglang_router_ip, args.sglang_router_port)
    reply = await (send or http.post)(url, payload, headers=headers)
    if not isinstance(reply, dict) or "meta_info" not in reply:
        raise JobError(f"{url} did not answer as SGLang does: {reply!r:.200}")
    meta_info = reply["meta_info"]
    scored = meta_info.get("output_token_logprobs") or []  # absent when the request was aborted in the queue
    text, is_abort = reply.get("text"), (meta_info.get("finish_reason") or {}).get("type") == "abort"
    if is_abort and payload.get("return_routed_experts") and meta_info.get("routed_experts") is None:
        scored, text = [], None  # as after a retraction: their experts are lost, so these tokens are sampled again
    sample.append_response_tokens(
        args,
        tokens=[entry[1] for entry in scored],
        log_probs=[entry[0] for entry in scored],
        text=text,
        meta_info=meta_info | start,
    )
    return sample


def _with_images(args: Namespace, sample: Sample, prompt_ids: list[int] | None) -> list[str]:
    """Gives the sample its spans, and a new one its expanded tokens. Returns the images as the engines take them."""
    if (form := job_format(args)) is None:
        if pictures_of(sample):
            raise JobError("the sample has images, and a job takes those only with --multimodal-keys")
        return []
    try:
        images = current_images(sample, form)
        if images and prompt_ids is not None:
            sample.tokens = np.repeat(prompt_ids, placeholders.repeats(prompt_ids, images, form.tower)).tolist()
        set_images(sample, images, form)
    except ValueError as error:
        raise JobError(str(error)) from None
    return [data_uri(image) for image in images]


@functools.lru_cache(maxsize=8)
def _encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The samples of a group start one after another, and a long prompt holds up the event loop."""
    return tokenizer.encode(prompt, add_special_tokens=False)
