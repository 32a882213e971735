"""Plugins as a slime user would have written them."""

import asyncio
import json
import random
from pathlib import Path

from slime.rollout.sglang_rollout import GenerateState, generate
from slime.utils.http_utils import post
from slime.utils.types import Sample


def replay(args, rollout_id, data_source, evaluation=False):
    return [[Sample(**fields) for fields in group] for group in json.loads(Path("samples.json").read_text())]


async def converse(args, sample, sampling_params):
    """Several turns, with an observation between them that is not trained on."""
    tokenizer = GenerateState(args).tokenizer
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    sample.tokens = sample.tokens or tokenizer.encode(sample.prompt, add_special_tokens=False)
    while sample.metadata.setdefault("round_number", 0) < args.max_turns:
        if sample.response_length:
            sample.append_response_tokens(args, tokens=tokenizer.encode("ok"), text="ok", trainable=False)
        request = {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
        if args.use_rollout_routing_replay:
            request["return_routed_experts"] = True
        reply = await post(url, request)
        scored = reply["meta_info"].get("output_token_logprobs") or []
        tokens, log_probs = [entry[1] for entry in scored], [entry[0] for entry in scored]
        sample.append_response_tokens(
            args, tokens=tokens, log_probs=log_probs, text=reply["text"], meta_info=reply["meta_info"]
        )
        if sample.status is Sample.Status.ABORTED:
            break
        sample.metadata["round_number"] += 1
    return sample


async def call_a_tool(args, sample, sampling_params):
    """Two turns around a tool call that is slow for some samples, the same ones in every run."""
    budget = sampling_params["max_new_tokens"]
    await generate(args, sample, sampling_params)
    sample.non_generation_time = args.tool_seconds * (random.Random(sample.index).random() < args.slow_share)
    await asyncio.sleep(sample.non_generation_time)
    sample.append_response_tokens(args, tokens=[1, 2], text="ok", trainable=False)
    return await generate(args, sample, sampling_params | {"max_new_tokens": sample.response_length + budget})


async def odd_share(args, samples, **kwargs):
    return [sum(token % 2 for token in each.tokens[-each.response_length :]) / each.response_length for each in samples]


async def scripted(args, sample, sampling_params):
    """Needs no engine, and depends only on the prompt and the sample's number, so a run can be repeated."""
    draw = random.Random(f"{sample.prompt} {sample.index}")
    sample.response_length = draw.randint(2, 12)
    sample.tokens = [*sample.prompt.encode(), *draw.randbytes(sample.response_length)]
    sample.reward, sample.status = draw.randint(0, 1), Sample.Status.COMPLETED
    return sample


def record_samples(args, groups):
    seen = [
        {"index": each.index, "versions": [*map(int, each.weight_versions)], "tool_seconds": each.non_generation_time}
        for group in groups
        for each in group
    ]
    with Path("samples_seen.jsonl").open("a") as file:
        print(json.dumps(seen), file=file)


def record_prompts(args, groups):
    with Path("prompts_seen.txt").open("a") as file:
        print(*(group[0].prompt for group in groups), file=file)
