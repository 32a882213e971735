"""Asks the engines for one reply, token in and token out."""

import asyncio
import contextlib
import contextvars
import logging
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from slimecp.agents.adapters.protocol import Call, Refusal
from slimecp.agents.session import Prompt, Sampled, Session
from slimecp.agents.token_tree import as_tokens
from slimecp.generation import http
from slimecp.generation.state import GenerateState
from slimecp.images.format import ImageFormat
from slimecp.sample import Sample

logger = logging.getLogger(__name__)

_ABORT_SECONDS = 5.0
_DEFAULTS = {
    "max_new_tokens": 4096,
    "skip_special_tokens": False,
    "no_stop_trim": True,
    "spaces_between_special_tokens": False,
}


def job_setting(name: str) -> Any:
    """None outside a job. slime's adapters are given no `args`."""
    state = GenerateState.current()
    return getattr(state.args, name, None) if state else None


def image_format() -> ImageFormat | None:
    state = GenerateState.current()
    return state.image_format if state else None


def temperature_of(session_defaults: Mapping[str, Any]) -> float | None:
    own = session_defaults.get("temperature")
    return job_setting("rollout_temperature") if own is None else own


def sampling_params(session_defaults: Mapping[str, Any], call: Call, room: int | None) -> dict[str, Any]:
    """Raises ValueError for what the engine would refuse, which must not pass for its failure."""
    asked = _checked(call.sampling)
    if (temperature := temperature_of(session_defaults)) is not None:  # the trainer scores at this one
        is_greedy = asked.get("top_k") == 1  # the temperature 0 by another name
        asked |= {"temperature": temperature} | ({"top_k": None} if is_greedy else {})
    params: dict[str, Any] = _DEFAULTS | {
        key: value for each in (session_defaults, asked) for key, value in each.items() if value is not None
    }
    if stops := list(dict.fromkeys(stop_texts(call.stop) + stop_texts(params.get("stop")))):
        params["stop"] = stops
    if call.max_tokens is not None and not (isinstance(call.max_tokens, int | float) and call.max_tokens >= 1):
        raise ValueError("the limit on the reply's tokens must be a positive number")
    budget = min(int(limit) for limit in (params["max_new_tokens"], call.max_tokens, room) if limit is not None)
    least = {"min_new_tokens": budget} if params.get("min_new_tokens", 0) > budget else {}
    return params | {"max_new_tokens": budget, **least}


def stop_texts(stop: Any) -> list[str]:
    texts = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("stop sequences must be text")
    return [text for text in texts if text]


async def sample(
    url: str, session: Session, routing_key: str | None, prompt: Prompt, params: dict[str, Any], attempts: int
) -> Sampled:
    """Raises a Refusal if the engine fails or aborts. Failures while an engine restarts use up no attempt."""
    if params["max_new_tokens"] <= 0:
        return Sampled(as_tokens([]), np.empty(0), "length")
    experts = session.known_experts(prompt, http.policy.routing) if http.policy.routing else None
    rid = uuid.uuid4().hex
    payload = {"rid": rid, "input_ids": session.plain(prompt.tokens), "sampling_params": params, "return_logprob": True}
    if session.images and (uris := session.images.uris(prompt.tokens)):
        payload["image_data"] = uris
    payload |= experts.request_fields if experts else {}
    headers = {"X-SMG-Routing-Key": routing_key} if routing_key else None
    try:
        # An app that a generator started has that one episode's context, in which the job would count every session.
        posting = http.post(f"{url}/generate", payload, max_retries=attempts, headers=headers)
        reply = await asyncio.create_task(posting, context=contextvars.Context())
        if not isinstance(reply, dict) or "meta_info" not in reply:
            raise http.RequestError(f"{url}/generate did not answer as SGLang does: {reply!r:.200}")
    except asyncio.CancelledError:
        await _abort(url, rid)
        raise
    except http.RequestError as error:
        await _abort(url, rid)
        logger.warning("An agent's call failed: %s", error)
        final = isinstance(error, http.RequestRefused)
        raise Refusal(502, "api_error", "the engine failed; the job's log has the cause", final=final) from None
    meta_info = reply["meta_info"]
    scored, finish = meta_info.get("output_token_logprobs") or [], meta_info.get("finish_reason") or {}
    session.count(len(scored), meta_info)
    if finish.get("type") == "abort":
        state = GenerateState.current()
        raise Refusal(503, "api_error", "the engine aborted the request", final=bool(state and state.aborted))
    counted = Sample()
    counted.update_from_meta_info(None, meta_info | {"routed_experts": None})
    return Sampled(
        tokens=as_tokens([entry[1] for entry in scored]),
        log_probs=np.array([entry[0] for entry in scored], np.float64),
        finish_reason=finish.get("type", "stop"),
        stop_token=matched if isinstance(matched := finish.get("matched"), int) else None,
        weight_versions=tuple(counted.weight_versions),
        experts=experts.with_reply(len(prompt.tokens) + len(scored), meta_info) if experts else None,
    )


def _checked(asked: Mapping[str, Any]) -> dict[str, Any]:
    ranges = {"temperature": (0, 100), "top_p": (0, 1), "top_k": (-1, 2**31)}
    for name, value in asked.items():
        least, most = ranges[name]
        if not isinstance(value, int if name == "top_k" else int | float) or not least <= value <= most:
            raise ValueError(f"{name} must be a number from {least} to {most}")
    return {name: value for name, value in asked.items() if value or name == "temperature"}  # SGLang refuses 0


async def _abort(url: str, rid: str) -> None:
    with contextlib.suppress(Exception):  # the engine may be the one that is gone
        await http.request(f"{url}/abort_request", {"rid": rid}, _ABORT_SECONDS)
