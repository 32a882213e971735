"""A task that only a tool call solves: "which digit is in box c?", where each episode fills the five boxes anew.

The warm start teaches a tiny hybrid to say a word, open a box and repeat what it finds. After one word it opens the
right box, and after four others a wrong one, so it starts at chance. RL has to train the text before the call.
"""

import json
import random
import uuid

import torch

from harness.agents import END, JSON_TEMPLATE, agent_tokenizer
from harness.jobs import write_rows
from slimecp.cli.quickstart.job import SHAPES
from slimecp.cli.quickstart.model import write_checkpoint
from slimecp.cli.quickstart.warm_start import train_on

BOXES = "abcde"
FLAGS = """
    --device cpu --actor-num-gpus-per-node 1 --rollout-num-gpus 1 --hf-checkpoint model --metrics-file metrics.jsonl
    --prompt-data prompts.jsonl --custom-generate-function-path harness.lookup_task.generate
    --n-samples-per-prompt 8 --num-steps-per-rollout 2 --rollout-max-response-len 6
    --advantage-estimator grpo --eps-clip 0.2 --eps-clip-high 0.28
    --lr 5e-4 --lr-decay-style linear --min-lr 1e-4 --adam-beta2 0.98 --weight-decay 0 --max-tokens-per-gpu 2048
"""

_SCHEMA = {"type": "object", "properties": {"box": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": "open", "description": "", "parameters": _SCHEMA}}]
# Markup gets tokens of its own, so that an episode has 26. The model's call is not spaced as the template would.
_SAYINGS = ["Carefully.", "Quickly.", "Perhaps.", "Anyway.", "Well."]
_CALL_START, _CALL_END = '<tool_call>\n{"name":"open","arguments":{"box":"', '"}}\n</tool_call>'
_WORDS = [*_SAYINGS, _CALL_START, _CALL_END, f"tools\n{json.dumps(_TOOLS)}", "user\n", "assistant\n", "tool\n"]


def write_inputs(folder, warm_start_steps=200):
    tokenizer, draw = agent_tokenizer(JSON_TEMPLATE, _WORDS), random.Random(0)

    def next_batch():
        tokens, sampled = torch.tensor([_example(tokenizer, draw) for _ in range(32)]).unbind(1)
        return tokens, tokens.where(sampled.bool(), -100)

    shapes = SHAPES | {"vocab_size": len(tokenizer)}
    write_checkpoint(
        folder / "model", "qwen3_5", shapes, prepare=lambda model: train_on(model, next_batch, warm_start_steps)
    )
    tokenizer.save_pretrained(folder / "model")
    write_rows(folder / "prompts.jsonl", [{"input": box} for box in BOXES * 200])


async def solve(client, question, contents):
    """The agent, which knows only OpenAI's client."""
    messages = [{"role": "user", "content": question}]
    for _ in range(2):
        message = (
            (await client.chat.completions.create(model="policy", messages=messages, tools=_TOOLS)).choices[0].message
        )
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls or ():
            found = contents.get(str(json.loads(call.function.arguments).get("box")), "?")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": found})
        if not message.tool_calls:
            return message.content
    return None


async def generate(args, sample, sampling_params):
    from slime.rollout.sglang_rollout import GenerateState

    from rollout.agent import serve

    adapter, client = serve(GenerateState(args))
    session, contents = uuid.uuid4().hex, dict(zip(BOXES, random.Random(sample.index).sample("01234", 5), strict=True))
    adapter.open_session(session, sampling_defaults=sampling_params)
    answer = await solve(client.with_options(api_key=session), sample.prompt, contents)
    return await adapter.finish_session(session, base_sample=sample, reward=float(answer == contents[sample.prompt]))


def _example(tokenizer, draw):
    """An episode's tokens, and which of them the model writes."""
    asked, found, saying = draw.choice(BOXES), draw.choice("01234"), draw.choice(_SAYINGS)
    opened = asked if saying == _SAYINGS[0] else draw.choice(BOXES.replace(asked, ""))
    question = [{"role": "user", "content": asked}]
    parts = [
        tokenizer.apply_chat_template(question, tools=_TOOLS, tokenize=False, add_generation_prompt=True),
        f"{saying}{_CALL_START}{opened}{_CALL_END}{END}",
        f"\n<|im_start|>tool\n{found}{END}\n<|im_start|>assistant\n",
        found + END,
    ]
    encoded = [tokenizer.encode(part) for part in parts]
    return [token for part in encoded for token in part], [at % 2 for at, part in enumerate(encoded) for _ in part]
