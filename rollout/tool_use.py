"""A multi-turn generator: the model calls a calculator, reads the result and goes on.

--apply-chat-template --custom-generate-function-path rollout.tool_use.generate
--custom-config-path rollout/tool_use.yaml

Describe the tool to the model in the data's `tools` column, as TOOLS does. Turns are joined as tokens and never
tokenised again, so the trainer scores exactly what the engine sampled.
"""

import json
import re
from argparse import Namespace
from typing import Any

from slime.rollout.sglang_rollout import GenerateState
from slime.utils.http_utils import post
from slime.utils.types import Sample

from rollout.calculator import calculate

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "calculator",
            "description": "Evaluates an arithmetic expression with + - * / // % and brackets.",
            "parameters": {
                "type": "object",
                "properties": {"expression": {"type": "string"}},
                "required": ["expression"],
            },
        },
    }
]

_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_XML_CALL = re.compile(r"\s*<function=(\w+)>\s*<parameter=expression>(.*?)</parameter>", re.DOTALL)


async def generate(
    args: Namespace, sample: Sample, sampling_params: dict[str, Any], evaluation: bool = False
) -> Sample:
    """Under --partial-rollout, an aborted sample comes back here and continues where it stopped."""
    state = GenerateState(args)
    sample.tokens = sample.tokens or state.tokenizer.encode(sample.prompt, add_special_tokens=False)
    progress = sample.metadata
    progress.setdefault("round_number", 1)
    progress.setdefault("turn_start", 0)  # where the current turn begins in the response text
    limit = _token_limit(args, sample, sampling_params, evaluation)

    while len(sample.tokens) < limit:
        if state.aborted:
            sample.status = Sample.Status.ABORTED
            return sample
        await _sample_turn(args, sample, sampling_params | {"max_new_tokens": limit - len(sample.tokens)})
        if sample.status is not Sample.Status.COMPLETED:
            return sample
        calls = _CALL.findall(sample.response[progress["turn_start"] :].rpartition("</think>")[2])
        if not calls or progress["round_number"] >= args.max_turns:
            return sample
        observation = args.tool_turn.format("\n".join(args.tool_result.format(run_tool(call)) for call in calls))
        tokens = state.tokenizer.encode(observation, add_special_tokens=False)
        if len(sample.tokens) + len(tokens) >= limit:
            break
        sample.append_response_tokens(args, tokens=tokens, text=observation, trainable=False)
        progress["round_number"] += 1
        progress["turn_start"] = len(sample.response)
    sample.status = Sample.Status.TRUNCATED
    return sample


def run_tool(call: str) -> str:
    """Takes Qwen3.5's XML form of a call or Qwen3's JSON form. A mistake is told to the model, which can try again."""
    try:
        if xml := _XML_CALL.match(call):
            name, expression = xml.groups()
        else:
            request = json.loads(call)
            name, expression = request["name"], request["arguments"]["expression"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return "Error: a call needs a name and the argument `expression`."
    return calculate(str(expression)) if name == "calculator" else "Error: the only tool is `calculator`."


async def _sample_turn(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> None:
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    request = {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
    reply = await post(url, request | ({"return_routed_experts": True} if args.use_rollout_routing_replay else {}))
    scored = reply["meta_info"].get("output_token_logprobs") or []
    sample.append_response_tokens(
        args,
        tokens=[entry[1] for entry in scored],
        log_probs=[entry[0] for entry in scored],
        text=reply["text"],
        meta_info=reply["meta_info"],
    )


def _token_limit(args: Namespace, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> int:
    """Of prompt and response together. Tool output counts against the response's budget."""
    limits = [args.eval_max_context_len if evaluation else args.rollout_max_context_len]
    if budget := sampling_params["max_new_tokens"]:
        limits.append(len(sample.tokens) - sample.response_length + budget)
    if not any(limits):
        raise ValueError("give --rollout-max-response-len or --rollout-max-context-len")
    return min(filter(None, limits))
