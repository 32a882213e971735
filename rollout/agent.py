"""Trains an agent that was written for OpenAI's client and knows nothing of tokens.

--custom-generate-function-path rollout.agent.generate --custom-config-path rollout/tool_use.yaml --rm-type math

Leave out --apply-chat-template: the adapter renders each call. Replace `solve` with your own agent.
"""

import functools
import uuid
from argparse import Namespace
from dataclasses import replace
from typing import Any

import openai
from slime.agent.adapters import OpenAIAdapter
from slime.agent.aiohttp_threaded import run_app_in_thread
from slime.agent.parsing import parse_arguments
from slime.rollout.rm_hub import async_rm
from slime.rollout.sglang_rollout import GenerateState, get_model_url
from slime.utils.types import Sample

from rollout.calculator import calculate
from rollout.tool_use import TOOLS


async def solve(client: openai.AsyncOpenAI, messages: list[Any], max_turns: int) -> str:
    """The agent: it calls the calculator until it has an answer."""
    for _ in range(max_turns):
        completion = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            result = calculate(str(parse_arguments(call.function.arguments).get("expression")))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


async def generate(
    args: Namespace, sample: Sample, sampling_params: dict[str, Any], evaluation: bool = False
) -> list[Sample]:
    """One sample for each branch of the session. A tool loop has one."""
    state, session = GenerateState(args), uuid.uuid4().hex
    adapter, client = serve(state)
    limit = args.eval_max_context_len if evaluation else args.rollout_max_context_len
    adapter.open_session(session, sampling_defaults=sampling_params, max_context_tokens=limit)
    messages = [{"role": "user", "content": sample.prompt}] if isinstance(sample.prompt, str) else list(sample.prompt)
    try:
        answer = await solve(client.with_options(api_key=session), messages, args.max_turns)
    except BaseException as error:
        if not _is_marked_on_the_samples(error):
            await adapter.drop_session(session)
            raise
        answer = ""
    reward = await async_rm(args, replace(sample, response=answer))
    return await adapter.finish_session(session, base_sample=sample, reward=reward)


def _is_marked_on_the_samples(error: BaseException) -> bool:
    """An engine's failure or abort makes the session ABORTED, and a full context TRUNCATED."""
    if not isinstance(error, openai.APIStatusError):
        return False
    return error.status_code >= 500 or error.code == "context_length_exceeded"


@functools.cache
def serve(state: GenerateState) -> tuple[OpenAIAdapter, openai.AsyncOpenAI]:
    """Once for the job, on loopback, since the agent runs in this process."""
    adapter = OpenAIAdapter(tokenizer=state.tokenizer, sglang_url=get_model_url(state.args, "policy", endpoint=""))
    server = run_app_in_thread(adapter.app, host="127.0.0.1", thread_name="adapter")
    connections = openai.DefaultAsyncHttpxClient(trust_env=False)
    url = f"http://{server.host}:{server.port}/v1"
    return adapter, openai.AsyncOpenAI(base_url=url, api_key="", http_client=connections, timeout=None, max_retries=0)
