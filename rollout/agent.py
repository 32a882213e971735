"""Trains an agent that was written for OpenAI's client and knows nothing of tokens.

--custom-generate-function-path rollout.agent.generate --custom-config-path rollout/tool_use.yaml --rm-type math

Leave out --apply-chat-template: the adapter renders each call. For JSON tool calls, as Qwen3 writes them, add
--sglang-tool-call-parser qwen. Replace `solve` with your own agent.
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
    """One sample for each stretch of the session whose calls continue one another token for token."""
    state, session = GenerateState(args), uuid.uuid4().hex
    adapter, client = _serve(state)
    limit = args.eval_max_context_len if evaluation else args.rollout_max_context_len
    adapter.open_session(session, sampling_defaults=sampling_params, max_context_tokens=limit)
    messages = [{"role": "user", "content": sample.prompt}] if isinstance(sample.prompt, str) else list(sample.prompt)
    try:
        answer = await solve(client.with_options(api_key=session), messages, args.max_turns)
    except BaseException as error:
        await adapter.drop_session(session)
        if isinstance(error, openai.APIError) and state.aborted:  # the batch is full
            return [replace(sample, status=Sample.Status.ABORTED)]
        raise
    reward = await async_rm(args, replace(sample, response=answer))
    samples = await adapter.finish_session(session, base_sample=sample, reward=reward)
    return samples[-1:] if evaluation else samples  # a session counts once in a score


@functools.cache
def _serve(state: GenerateState) -> tuple[OpenAIAdapter, openai.AsyncOpenAI]:
    """Once for the job, on loopback, since the agent runs in this process."""
    args = state.args
    adapter = OpenAIAdapter(
        tokenizer=state.tokenizer,
        sglang_url=get_model_url(args, "policy", endpoint=""),
        tool_parser=args.sglang_tool_call_parser,
        reasoning_parser=args.sglang_reasoning_parser,
        fork_threshold_tokens=0,  # every turn is trained on, even if that takes another sample
    )
    server = run_app_in_thread(adapter.app, host="127.0.0.1", thread_name="adapter")
    connections = openai.DefaultAsyncHttpxClient(trust_env=False)
    url = f"http://{server.host}:{server.port}/v1"
    return adapter, openai.AsyncOpenAI(base_url=url, api_key="", http_client=connections, timeout=None, max_retries=0)
