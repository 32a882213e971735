"""Generates one sample through the SGLang router."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from slimecp.data.tokenizer import Tokenizer
from slimecp.errors import JobError
from slimecp.generation import http
from slimecp.routed_experts import RoutingShape
from slimecp.sample import Sample, SampleStatus

type Send = Callable[..., Awaitable[Any]]  # takes a URL, a payload and `headers`, as `http.post` does


@dataclass(frozen=True)
class Router:
    ip: str
    port: int
    routes_by_session: bool = False
    routing: RoutingShape | None = None  # asks for the experts that the engine chose

    @property
    def generate_url(self) -> str:
        host = f"[{self.ip}]" if ":" in self.ip and not self.ip.startswith("[") else self.ip
        return f"http://{host}:{self.port}/generate"


async def generate(
    router: Router,
    tokenizer: Tokenizer,
    sample: Sample,
    sampling_params: Mapping[str, Any],
    max_context: int | None,
    send: Send | None = None,
) -> Sample:
    """A sample that already has part of a response continues from there, with what is left of the budget."""
    if not sample.tokens:
        if not isinstance(sample.prompt, str):
            raise JobError("the prompt is a list of messages; add --apply-chat-template")
        sample.tokens = list(_encode(tokenizer, sample.prompt))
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
    held = sample.rollout_routed_experts
    # A sample that goes on keeps the rows that its earlier tokens were sampled with.
    start = {"routed_experts_start_len": 0 if held is None else min(len(held), len(sample.tokens) - 1)}
    if router.routing:
        payload |= {"return_routed_experts": True, **start}
    headers = {"X-SMG-Routing-Key": sample.session_id} if router.routes_by_session and sample.session_id else None
    reply = await (send or http.post)(router.generate_url, payload, headers=headers)
    if not isinstance(reply, dict) or "meta_info" not in reply:
        raise JobError(f"{router.generate_url} did not answer as SGLang does: {reply!r:.200}")
    meta_info = reply["meta_info"]
    scored = meta_info.get("output_token_logprobs") or []  # absent when the request was aborted in the queue
    sample.append_response_tokens(
        router.routing,
        tokens=[entry[1] for entry in scored],
        log_probs=[entry[0] for entry in scored],
        text=reply.get("text"),
        meta_info=meta_info | start,
    )
    return sample


@functools.lru_cache(maxsize=8)
def _encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The samples of a group start one after another, and a long prompt holds up the event loop."""
    return tokenizer.encode(prompt, add_special_tokens=False)
