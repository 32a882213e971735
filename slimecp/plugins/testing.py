"""Runs a plugin outside a job, in its own unit tests. Importing this module makes `slime.*` importable."""

import asyncio
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from slimecp.agents.serving import run_app_in_thread
from slimecp.generation.state import GenerateState
from slimecp.hooks.args import complete_args
from slimecp.hooks.imports import prepare_imports
from slimecp.sample import Episode, Sample
from slimecp.system.network import LOOPBACK

prepare_imports()

_LOG_PROB = -0.5


def make_args(**settings: Any) -> Namespace:
    """Every flag at its default, then `settings`, which may also be your own keys. Resets `GenerateState`."""
    args = complete_args(Namespace(**{"rollout_max_response_len": 1024} | settings))
    GenerateState.clear_instance()
    GenerateState(args)
    return args


@contextmanager
def scripted_model(args: Namespace, answer: Callable[[str], str]) -> Iterator[list[dict[str, Any]]]:
    """Serves `/generate` on loopback, and points `args` at it. Yields the requests that arrive.

    `answer` gets the text so far, and gives what the model writes before its end token. It needs `args.hf_checkpoint`.
    """
    tokenizer, requests = GenerateState(args).tokenizer, []

    async def generate(http_request: web.Request) -> web.Response:
        requests.append(request := await http_request.json())
        prompt = request.get("input_ids") or tokenizer.encode(request["text"], add_special_tokens=False)
        wanted = tokenizer.encode(answer(tokenizer.decode(prompt)) + tokenizer.eos_token, add_special_tokens=False)
        tokens = wanted[: request.get("sampling_params", {}).get("max_new_tokens")]
        meta_info = {
            "finish_reason": {"type": "stop" if tokens == wanted else "length"},
            "output_token_logprobs": [[_LOG_PROB, token, None] for token in tokens],
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
        }
        return web.json_response({"text": tokenizer.decode(tokens), "output_ids": tokens, "meta_info": meta_info})

    app = web.Application(client_max_size=2**30)
    app.router.add_post("/generate", generate)
    server = run_app_in_thread(app, host=LOOPBACK, thread_name="scripted-model")
    args.sglang_router_ip, args.sglang_router_port = server.host, server.port
    try:
        yield requests
    finally:
        server.stop()


def run_sample(args: Namespace, sample: Sample, evaluation: bool = False) -> Episode:
    """Generator, sample hooks and reward, with the checks that a job makes on each."""
    state = GenerateState(args)
    return asyncio.run(state.run_episode(sample, dict(state.sampling_params), evaluation))
