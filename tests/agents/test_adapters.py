"""OpenAI's and Anthropic's own clients, against the adapters and a scripted engine."""

import asyncio
import contextlib
import itertools
import json
import time
from pathlib import Path

import anthropic
import httpx
import openai
import pytest

from harness.scripted_engine import Reply
from slimecp.agents.adapters import AnthropicAdapter, OpenAIAdapter
from slimecp.agents.parsing import parse_model_output
from slimecp.agents.serving import run_app_in_thread
from slimecp.data.tokenizer import checkpoint_tokenizer
from slimecp.sample import Sample

END = "<|im_end|>"
CALL = "<tool_call><function=calculator><parameter=expression>3 - 2</parameter></function></tool_call>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}<tool_call>"
    "<function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>"
    "{{ value }}</parameter>{% endfor %}</function></tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
TOOLS = [{"type": "function", "function": {"name": "calculator", "parameters": {"type": "object"}}}]
QUESTION = [{"role": "user", "content": "q"}]


@pytest.fixture
def serve(job, monkeypatch):
    monkeypatch.setattr(job.tokenizer, "chat_template", TEMPLATE)
    job.engine.script = lambda prompt, request: Reply((r"\boxed{1}" if "tool\n1" in prompt else CALL) + END)
    with contextlib.ExitStack() as stack:

        def serve(kind, **options):
            adapter = kind(tokenizer=job.tokenizer, sglang_url=job.engine.url, **options)
            server = run_app_in_thread(adapter.app, host="127.0.0.1", thread_name="adapter")
            stack.callback(server.stop)
            return adapter, f"http://127.0.0.1:{server.port}"

        yield serve


def finish(adapter, **options):
    return asyncio.run(adapter.finish_session("s", base_sample=Sample(index=0), reward=1, **options))


def trained_text(job, sample):
    return job.tokenizer.decode(list(itertools.compress(sample.tokens[-sample.response_length :], sample.loss_mask)))


def ask(url, timeout=30, **body):
    body = {"messages": QUESTION, "user": "s"} | body
    return httpx.post(f"{url}/v1/chat/completions", json=body, timeout=timeout, trust_env=False)


def openai_agent(url, stream):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="s", http_client=openai.DefaultHttpxClient(trust_env=False))
    messages = list(QUESTION)
    while True:
        options = {"model": "m", "messages": messages, "extra_body": {"tools": TOOLS}}
        if stream:
            with client.chat.completions.stream(**options) as events:
                completion = events.get_final_completion()
        else:
            completion = client.chat.completions.create(**options)
        choice = completion.choices[0]
        if choice.finish_reason != "tool_calls":
            return choice.message.content, completion.usage.completion_tokens
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "1"}
        messages += [choice.message.model_dump(), result]


def anthropic_agent(url, stream):
    client = anthropic.Anthropic(base_url=url, api_key="s", http_client=anthropic.DefaultHttpxClient(trust_env=False))
    options = {"model": "m", "max_tokens": 500, "tools": [{"name": "calculator", "input_schema": {"type": "object"}}]}
    messages = list(QUESTION)
    while True:
        if stream:
            with client.messages.stream(messages=messages, **options) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(messages=messages, **options)
        if reply.stop_reason != "tool_use":
            return reply.content[0].text, reply.usage.output_tokens
        result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": [{"type": "text", "text": "1"}]}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "agent"), [(OpenAIAdapter, openai_agent), (AnthropicAdapter, anthropic_agent)])
def test_an_agent_trains_on_the_tokens_that_were_sampled(job, serve, kind, agent, stream):
    adapter, url = serve(kind)
    assert agent(url, stream) == (r"\boxed{1}", 10)
    (sample,) = finish(adapter)
    assert trained_text(job, sample) == CALL + END + r"\boxed{1}" + END
    assert sample.tokens[:-10] == job.engine.requests[-1]["input_ids"]
    assert sample.rollout_log_probs == [-0.5 * trained for trained in sample.loss_mask]
    assert (sample.metadata["use_tool"], sample.weight_versions) == (True, ["1", "1"])
    assert sample.response.startswith(CALL)
    assert {headers["X-SMG-Routing-Key"] for headers in job.engine.headers} == {"s"}


def test_every_token_of_every_branch_keeps_the_experts_it_was_first_read_with(job, serve, checkpoint):
    job.open(f"--hf-checkpoint {checkpoint('qwen3_5_moe')} --use-rollout-routing-replay")
    job.engine.script = lambda prompt, request: Reply("abc" + END, expert=len(job.engine.requests))
    adapter, url = serve(OpenAIAdapter)
    history = [*QUESTION, ask(url).json()["choices"][0]["message"]]
    for follow_up in ("same start, one", "same start, two"):
        ask(url, messages=[*history, {"role": "user", "content": follow_up}])
    first, one, two = (request["input_ids"] for request in job.engine.requests)
    after_first, fork = (
        len(first) + 3,
        next(at for at, pair in enumerate(zip(one, two, strict=True)) if len({*pair}) > 1),
    )

    assert [request["routed_experts_start_len"] for request in job.engine.requests] == [0, after_first, fork]
    assert [sample.rollout_routed_experts[:, 0, 0].tolist() for sample in finish(adapter)] == [
        [1] * after_first + [2] * (len(one) + 3 - after_first),
        [1] * after_first + [2] * (fork - after_first) + [3] * (len(two) + 3 - fork),
    ]


def test_a_request_can_only_lower_the_budget(job, serve):
    adapter, url = serve(OpenAIAdapter, max_turns_per_sid=4)
    adapter.open_session("s", sampling_defaults={"max_new_tokens": 8, "top_p": 0.5}, max_context_tokens=30)
    with pytest.raises(ValueError, match="already exists"):
        adapter.open_session("s")
    bodies = [{"max_tokens": 3, "top_p": 0.9}, {"max_tokens": 99}]
    bodies += [{"messages": [{"role": "user", "content": "x" * length}]} for length in (6, 40)]
    assert {ask(url, **body).json()["choices"][0]["finish_reason"] for body in bodies} == {"length"}
    asked = [request["sampling_params"] for request in job.engine.requests]
    assert [(each["max_new_tokens"], each["top_p"]) for each in asked] == [(3, 0.9), (8, 0.5), (5, 0.5)]
    assert (ask(url).status_code, ask(url).json()["error"]["type"]) == (429, "rate_limit_error")
    assert ask(url, messages="text", user="other").status_code == 400
    assert [sample.response_length for sample in finish(adapter)] == [3, 8, 5]
    assert ask(url).status_code == 503


def test_an_engines_abort_is_not_taken_for_an_answer(job, serve):
    adapter, url = serve(OpenAIAdapter)
    assert ask(url).status_code == 200
    job.engine.script = lambda prompt, request: Reply("half", finish="abort")
    assert ask(url).status_code == 503
    assert [(sample.status, sample.reward) for sample in finish(adapter)] == [(Sample.Status.ABORTED, None)]


@pytest.mark.parametrize("ending", ["client leaves", "session ends", "engine fails"])
def test_a_call_that_is_not_answered_is_aborted_and_not_recorded(job, serve, ending):
    adapter, url = serve(OpenAIAdapter)
    job.engine.script = lambda prompt, request: Reply("x", status=500) if ending == "engine fails" else Reply(hang=True)

    async def call_and_end():
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            call = asyncio.create_task(
                client.post(f"{url}/v1/chat/completions", json={"messages": QUESTION, "user": "s"})
            )
            while not job.engine.requests:
                await asyncio.sleep(0.01)
            if ending == "client leaves":
                call.cancel()
            elif ending == "session ends":
                await adapter.shutdown_session("s", wait_timeout=0.01)
            await asyncio.gather(call, return_exceptions=True)

    asyncio.run(call_and_end())
    deadline = time.monotonic() + 30
    while not job.engine.aborted_ids and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (job.engine.aborted_ids, finish(adapter)) == ([job.engine.requests[0]["rid"]], [])


def test_anthropics_blocks_become_the_templates_messages():
    thought = [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "id": "x", "name": "f", "input": {"a": 1}}]
    results = [{"type": "tool_result", "tool_use_id": "x", "content": "2"}, {"type": "image", "source": {}}]
    turns = [("user", "q"), ("system", "hurry"), ("assistant", thought), ("user", results)]
    body = {"system": [{"type": "text", "text": "s"}], "messages": [{"role": r, "content": c} for r, c in turns]}
    messages = AnthropicAdapter(tokenizer=None, sglang_url="").translate(body).messages
    assert [(each["role"], each["content"]) for each in messages] == [
        ("system", "s"),
        ("user", "q"),
        ("user", "<system-reminder>\nhurry\n</system-reminder>"),
        ("assistant", ""),
        ("tool", "2"),
        ("user", "[image omitted]"),
    ]
    assert messages[3]["reasoning_content"] == "hm"
    assert messages[3]["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]


@pytest.mark.slow  # SGLang's parsers take seconds to import
def test_sglangs_parsers_find_reasoning_and_calls():
    call = json.dumps({"name": "calculator", "arguments": {"expression": "1"}})
    text = f"hm</think>\n\nLet me see.\n<tool_call>\n{call}\n</tool_call>"
    parsed = parse_model_output(text, tools_schema=TOOLS, tool_parser_name="qwen", reasoning_parser_name="qwen3")
    assert (parsed.reasoning, parsed.text) == ("hm", "Let me see.")
    assert parsed.tool_uses == [{"name": "calculator", "input": {"expression": "1"}}]


@pytest.mark.parametrize("replay", [False, True])
def test_the_example_agent_fills_a_batch(job, serve, checkpoint, monkeypatch, replay):
    config = Path(__file__).parents[2] / "rollout" / "tool_use.yaml"
    flags = f"--custom-generate-function-path rollout.agent.generate --custom-config-path {config}"
    if replay:
        model = checkpoint("qwen3_5_moe")
        monkeypatch.setattr(checkpoint_tokenizer(str(model), False), "chat_template", TEMPLATE)
        flags += f" --hf-checkpoint {model} --use-rollout-routing-replay"
    rollouts = job.open(f"{flags} --rollout-max-response-len 200")
    samples = rollouts.generate(0).samples
    assert [(trained_text(job, each), each.reward) for each in samples] == [(CALL + END + r"\boxed{1}" + END, 1)] * 4
    assert len(rollouts.to_sequences(samples)) == 4
