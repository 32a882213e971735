"""OpenAI's and Anthropic's own clients, against the adapters and a scripted engine."""

import asyncio
import contextlib
import itertools
import time
from pathlib import Path

import httpx
import pytest

from harness.agents import END, JSON_TEMPLATE, XML_TEMPLATE, served
from harness.scripted_engine import Reply
from slimecp.agents.adapters import AnthropicAdapter, OpenAIAdapter, base, delivery
from slimecp.agents.adapters.chat_completions import ChatCompletions
from slimecp.agents.adapters.messages import Messages
from slimecp.agents.adapters.protocol import Refusal
from slimecp.data.tokenizer import checkpoint_tokenizer
from slimecp.errors import JobError
from slimecp.sample import Sample
from tests.agents.vendors import STATUS_ERRORS, VENDORS, Anthropic, OpenAI, Responses, Said

CALL = "<tool_call><function=calculator><parameter=expression>3 - 2</parameter></function></tool_call>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}<tool_call>"
    "<function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>"
    "{{ value }}</parameter>{% endfor %}</function></tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TOOLS = {"calculator": {"type": "object"}}
QUESTION = [{"role": "user", "content": "q"}]
ASKED = [Said("user", "q")]
EXAMPLE = "--custom-generate-function-path rollout.agent.generate --custom-config-path"
EXAMPLE += f" {Path(__file__).parents[2] / 'rollout' / 'tool_use.yaml'}"


@pytest.fixture
def serve(job, monkeypatch):
    """Gives an adapter with the open session "s", and its address."""
    monkeypatch.setattr(job.tokenizer, "chat_template", TEMPLATE)
    job.engine.script = lambda prompt, request: Reply((r"\boxed{1}" if "tool\n1" in prompt else CALL) + END)
    with contextlib.ExitStack() as stack:

        def serve(kind=OpenAIAdapter, template=TEMPLATE, session=(), **options):
            job.tokenizer.chat_template = template
            adapter = kind(tokenizer=job.tokenizer, sglang_url=job.engine.url, **options)
            if session is not None:
                adapter.open_session("s", **dict(session))
            return adapter, stack.enter_context(served(adapter))

        yield serve


def finish(adapter, base_sample=None, **options):
    return asyncio.run(adapter.finish_session("s", base_sample=base_sample or Sample(index=0), reward=1, **options))


def trained_text(job, sample):
    return job.tokenizer.decode(list(itertools.compress(sample.tokens[-sample.response_length :], sample.loss_mask)))


def ask(url, **body):
    body = {"messages": QUESTION, "user": "s"} | body
    return httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60, trust_env=False, verify=False)


def last_prompt(job):
    return job.tokenizer.decode(job.engine.requests[-1]["input_ids"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("vendor", VENDORS)
def test_an_agent_trains_on_the_tokens_that_were_sampled(job, serve, vendor, stream):
    seen = []
    adapter, url = serve(vendor.adapter, debug_callback=lambda *facts: seen.append(facts))
    client = vendor(url)
    called = client.ask(ASKED, TOOLS, stream)
    answer = client.ask([*ASKED, called, Said("tool", "1")], TOOLS, stream)
    reason = {OpenAI: "tool_calls", Responses: "completed", Anthropic: "tool_use"}[vendor]
    assert (called.ending[0], answer.text) == (reason, r"\boxed{1}")
    row = Sample(index=0, metadata={"teacher": "code"})
    (sample,) = finish(adapter, row, extra_metadata={"exit": 0})
    assert trained_text(job, sample) == CALL + END + r"\boxed{1}" + END
    assert sample.tokens[:-10] == job.engine.requests[-1]["input_ids"] == seen[-1][-1].prompt_ids
    assert sample.metadata == {"teacher": "code", "exit": 0, "use_tool": True, "truncated": False, "ill_formed": False}
    assert (sample.status, sample.weight_versions) == (Sample.Status.COMPLETED, ["1", "1"])
    assert (sample.response.startswith(CALL), sample.prefix_cache_info.cached_tokens) == (True, 2)
    assert {headers["X-SMG-Routing-Key"] for headers in job.engine.headers} == {"s"}


def test_every_token_of_every_branch_keeps_the_experts_it_was_first_read_with(job, serve, checkpoint):
    job.open(f"--hf-checkpoint {checkpoint('qwen3_5_moe')} --use-rollout-routing-replay")
    job.engine.script = lambda prompt, request: Reply("abc" + END, expert=len(job.engine.requests))
    adapter, url = serve()
    history = [*QUESTION, ask(url).json()["choices"][0]["message"]]
    for follow_up in ("same start, one", "same start, two"):
        ask(url, messages=[*history, {"role": "user", "content": follow_up}])
    ask(url)
    first, one, two, _ = (request["input_ids"] for request in job.engine.requests)
    after_first, fork = len(first) + 3, next(at for at, token in enumerate(one) if token != two[at])

    starts = [request["routed_experts_start_len"] for request in job.engine.requests]
    assert starts == [0, after_first, fork, len(first) - 1]
    assert [sample.rollout_routed_experts[:, 0, 0].tolist() for sample in finish(adapter)] == [
        [1] * after_first + [2] * (len(one) + 3 - after_first),
        [1] * after_first + [2] * (fork - after_first) + [3] * (len(two) + 3 - fork),
        [1] * (len(first) - 1) + [4] * 4,
    ]


def test_a_request_can_only_lower_the_budget(job, serve):
    session = {"sampling_defaults": {"max_new_tokens": 8, "top_p": 0.5}, "max_context_tokens": 30}
    adapter, url = serve(session=session, max_turns_per_sid=4)
    with pytest.raises(ValueError, match="already exists"):
        adapter.open_session("s")
    bodies = [{"max_tokens": 3, "top_p": 0.9}, {"max_tokens": 99, "messages": [{"role": "user", "content": "r"}]}]
    bodies += [{"messages": [{"role": "user", "content": "x" * length}]} for length in (6, 40)]
    assert {ask(url, **body).json()["choices"][0]["finish_reason"] for body in bodies} == {"length"}
    asked = [request["sampling_params"] for request in job.engine.requests]
    assert [(each["max_new_tokens"], each["top_p"]) for each in asked] == [(3, 0.9), (8, 0.5), (5, 0.5)]
    over = ask(url)
    assert (over.status_code, over.json()["error"]["type"]) == (429, "rate_limit_error")
    samples = finish(adapter)
    assert [(each.response_length, each.status.value) for each in samples] == [(n, "truncated") for n in (3, 8, 5)]
    closed = ask(url)
    assert (closed.status_code, closed.headers["x-should-retry"], over.headers["x-should-retry"]) == (
        503,
        *["false"] * 2,
    )


@pytest.mark.parametrize(
    "body",
    [
        *({"messages": "text"}, {"messages": []}, {"n": 2}, {"top_p": "high"}, {"top_k": 0.5}, {"stop": [1]}),
        *({"max_tokens": 0}, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, {"tools": [{"name": 3}]}),
    ],
)
def test_a_bad_request_is_not_an_engines_failure(job, serve, body):
    adapter, url = serve()
    assert (ask(url, **body).status_code, job.engine.requests, finish(adapter)) == (400, [], [])


@pytest.mark.parametrize("vendor", VENDORS)
def test_only_the_key_of_an_open_session_is_served(job, serve, vendor):
    adapter, url = serve(vendor.adapter, session=None)
    assert vendor(url, "never opened").ask(ASKED).text == CALL  # as in slime, while the program opens none
    with pytest.raises(Refusal, match="no session"):
        adapter.manager.find("another", peer="192.0.2.1")
    adapter.open_session("s")
    with pytest.raises(STATUS_ERRORS) as refused:
        vendor(url, "another").ask(ASKED)
    assert (refused.value.status_code, len(job.engine.requests)) == (401, 1)


@pytest.mark.parametrize(("size", "status"), [(2**17, 400), (2**21, 413)])
@pytest.mark.parametrize("turns_before", [0, 1])
def test_a_call_far_beyond_the_context_is_not_tokenised(job, serve, monkeypatch, size, status, turns_before):
    monkeypatch.setattr(base, "_MAX_BODY_BYTES", 2**20)
    adapter, url = serve(session={"max_context_tokens": 1000})
    client = OpenAI(url)
    history = [*ASKED, client.ask(ASKED, TOOLS)] if turns_before else ASKED
    monkeypatch.setattr(type(job.tokenizer), "encode", lambda *_, **__: pytest.fail("it was tokenised"))
    with pytest.raises(STATUS_ERRORS) as refused:
        client.ask([*history, Said("tool", "x" * size)], TOOLS)
    assert (refused.value.status_code, refused.value.code) == (status, "context_length_exceeded")
    (sample,) = finish(adapter)
    assert (sample.status.value, sample.effective_response_length) == ("truncated", turns_before * (len(CALL) + 1))


@pytest.mark.parametrize("vendor", VENDORS)
def test_the_list_of_models_is_one(serve, vendor):
    _, url = serve(vendor.adapter, session={"max_context_tokens": 900})
    assert [(each.id, each.max_model_len) for each in vendor(url).client.models.list()] == [("policy", 900)]


def test_count_tokens_counts_the_prompt_that_the_call_gets(job, serve):
    _, url = serve(AnthropicAdapter)
    client = Anthropic(url)
    history = [*ASKED, client.ask(ASKED, TOOLS), Said("tool", "1")]
    counted = client.client.messages.count_tokens(model="m", **client.body(history, TOOLS)).input_tokens
    client.ask(history, TOOLS)
    assert [counted] == [len(request["input_ids"]) for request in job.engine.requests[1:]]


@pytest.mark.parametrize("vendor", VENDORS)
def test_stop_text_is_left_out_and_reported_and_the_turn_is_closed(job, serve, vendor):
    adapter, url = serve(vendor.adapter)
    job.engine.script = lambda prompt, request: Reply("Act: look\nSeen:")
    said = vendor(url).ask(ASKED, **{vendor.stop_key: ["never", "\nSeen:"]})
    reason = {OpenAI: "stop", Responses: "completed", Anthropic: "stop_sequence"}[vendor]
    assert (said.text, said.ending) == ("Act: look", (reason, "\nSeen:"))
    vendor(url).ask([*ASKED, said, Said("user", "rain")])
    assert last_prompt(job).endswith(f"Act: look\nSeen:{END}\n<|im_start|>user\nrain{END}\n<|im_start|>assistant\n")
    assert [trained_text(job, each) for each in finish(adapter)] == ["Act: look\nSeen:" * 2]


def test_half_an_emoji_in_a_tools_result_is_no_error(job, serve):
    _, url = serve()
    body = r'{"user": "s", "messages": [{"role": "user", "content": "cut \ud83d"}]}'
    assert httpx.post(f"{url}/v1/chat/completions", content=body, trust_env=False, timeout=60).status_code == 200
    assert "cut ?" in last_prompt(job)


@pytest.mark.parametrize(
    ("vendor", "flag", "body", "thinks"),
    [
        (OpenAI, None, {}, True),
        (OpenAI, "false", {}, False),
        (OpenAI, "false", {"chat_template_kwargs": {"enable_thinking": True}}, True),
        (Responses, None, {"reasoning": {"effort": "none"}}, False),
        (Anthropic, None, {"thinking": {"type": "disabled"}}, False),
        (Anthropic, "false", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
    ],
)
def test_the_job_and_the_request_switch_reasoning(job, serve, vendor, flag, body, thinks):
    job.open("", *(["--apply-chat-template-kwargs", f'{{"enable_thinking": {flag}}}'] if flag else []))
    _, url = serve(vendor.adapter, XML_TEMPLATE)
    job.engine.script = lambda prompt, request: Reply("words" + END)
    said = vendor(url).ask(ASKED, **body)
    assert last_prompt(job).endswith("<think>\n" if thinks else "</think>\n\n")
    assert (said.reasoning, said.text) == (("words", "") if thinks else ("", "words"))


def test_a_template_that_numbers_its_turns_is_rendered_whole(job, serve):
    adapter, url = serve(template=TEMPLATE.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}"))
    job.engine.script = lambda prompt, request: Reply("yes" + END)
    history = list(ASKED)
    for _ in range(3):
        history += [OpenAI(url).ask(history), Said("user", "more")]
    assert "user5\nmore" in last_prompt(job)
    assert [trained_text(job, each) for each in finish(adapter)] == [("yes" + END) * 3]


def test_a_reply_that_was_not_the_last_can_be_continued(job, serve):
    adapter, url = serve(template=JSON_TEMPLATE)
    job.engine.script = lambda prompt, request: Reply(f"<think>try {len(job.engine.requests)}</think>same{END}")
    first, _ = (OpenAI(url).ask(ASKED) for _ in range(2))
    OpenAI(url).ask([*ASKED, first, Said("tool", "1")])
    assert "<think>try 1</think>same" in last_prompt(job)
    assert len(finish(adapter)) == 2


def test_tokens_are_sampled_at_the_temperature_that_scores_them(job, serve):
    job.open("--rollout-temperature 0.7")
    _, url = serve()
    ask(url, temperature=0, top_k=1)
    (request,) = job.engine.requests
    assert (request["sampling_params"]["temperature"], "top_k" in request["sampling_params"]) == (0.7, False)


def test_a_session_of_another_temperature_is_not_trained_on(job, serve):
    job.write_plugin("""
        from rollout import agent
        async def generate(args, sample, sampling_params):
            return await agent.generate(args, sample, sampling_params | {"temperature": 0.2})
    """)
    rollouts = job.open(f"{EXAMPLE} --custom-generate-function-path plugin.generate --rollout-max-response-len 200")
    with pytest.raises(JobError, match=r"0\.2.*--rollout-temperature"):
        rollouts.generate(0)


@pytest.mark.parametrize("failure", [Reply("half", finish="abort"), Reply("down", status=500)], ids=["abort", "error"])
@pytest.mark.parametrize(("then", "void"), [("gives up", True), ("goes on elsewhere", True), ("asks again", False)])
def test_a_session_that_an_engine_cut_short_is_void(job, serve, failure, then, void):
    adapter, url = serve()
    assert ask(url).status_code == 200
    script, job.engine.script = job.engine.script, lambda prompt, request: failure
    helper = [{"role": "user", "content": "help"}]
    failed = ask(url, messages=helper)
    assert (failed.status_code >= 500, failed.headers["x-should-retry"]) == (True, "true")
    job.engine.script = script
    if then != "gives up":
        ask(url, messages=helper if then == "asks again" else QUESTION)
    marks = [(each.status.value, each.reward, each.engine_failed) for each in finish(adapter)]
    assert marks == ([("aborted", None, True)] if void else [("completed", 1, False)] * 2)


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_stream_tries_again_itself_and_then_ends_in_an_error(job, serve, vendor):
    adapter, url = serve(vendor.adapter)
    job.engine.script = lambda prompt, request: Reply("down", status=500)
    with pytest.raises(Exception, match="the engine failed"):
        vendor(url).ask(ASKED, stream=True)
    assert (len(job.engine.requests), [each.status.value for each in finish(adapter)]) == (3, ["aborted"])


@pytest.mark.parametrize(("kind", "ping"), [(OpenAIAdapter, ": ping"), (AnthropicAdapter, "event: ping")])
def test_a_stream_pings_while_the_engine_is_busy(job, serve, monkeypatch, kind, ping):
    monkeypatch.setattr(delivery, "PING_SECONDS", 0.01)
    _, url = serve(kind)
    job.engine.script = lambda prompt, request: Reply(hang=True)
    options = {"json": {"messages": QUESTION, "stream": True}, "headers": {"x-api-key": "s"}, "trust_env": False}
    with httpx.stream("POST", url + kind.apis[0].route, timeout=60, **options) as response:
        assert len(list(itertools.islice((line for line in response.iter_lines() if line == ping), 3))) == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["client leaves", "session ends"])
def test_a_call_that_is_not_answered_is_aborted_and_not_recorded(job, serve, ending, stream):
    adapter, url = serve()
    job.engine.script = lambda prompt, request: Reply(hang=True)

    async def call_and_end():
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            body = {"messages": QUESTION, "user": "s", "stream": stream}
            call = asyncio.create_task(client.post(f"{url}/v1/chat/completions", json=body))
            while not job.engine.requests:
                await asyncio.sleep(0.01)
            if ending == "client leaves":
                call.cancel()
            else:
                await adapter.shutdown_session("s", wait_timeout=0.01)
            await asyncio.gather(call, return_exceptions=True)

    asyncio.run(call_and_end())
    deadline = time.monotonic() + 60
    while not job.engine.aborted_ids and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (job.engine.aborted_ids, finish(adapter)) == ([job.engine.requests[0]["rid"]], [])


def test_anthropics_blocks_become_the_templates_messages():
    thought = [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "id": "x", "name": "f", "input": {"a": 1}}]
    results = [{"type": "tool_result", "tool_use_id": "x", "content": "2"}, {"type": "image", "source": {}}]
    turns = [("user", "q"), ("system", "hurry"), ("assistant", thought), ("user", results)]
    body = {"system": [{"type": "text", "text": "s"}], "messages": [{"role": r, "content": c} for r, c in turns]}
    messages = Messages(body).call().messages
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


@pytest.mark.parametrize("is_claude_code", [True, False])
def test_claude_codes_tool_loop_is_one_sample_but_anothers_edit_is_shown(job, serve, is_claude_code):
    adapter, url = serve(AnthropicAdapter, XML_TEMPLATE)
    job.engine.script = lambda prompt, request: Reply(f"hm</think>{CALL}{END}")
    messages, tools = list(QUESTION), [{"name": "calculator", "input_schema": {"type": "object"}}]
    for turn in range(3):
        billing = [f"x-anthropic-billing-header: cch={turn};"] if is_claude_code else []
        system = [{"type": "text", "text": text} for text in [*billing, "Be brief."]]
        reply = Anthropic(url).client.messages.create(
            model="m", max_tokens=999, system=system, messages=messages, tools=tools
        )
        thought, call = reply.content
        call.input["tidied"] = True
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "1"}
        messages += [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]
        messages.append({"role": "system", "content": "Hurry."})
    assert "system\nBe brief." in last_prompt(job) and "tool\n1\n\n<system-reminder>\nHurry." in last_prompt(job)
    assert (len(finish(adapter)), "tidied" in last_prompt(job)) == ((1, False) if is_claude_code else (3, True))


def test_results_reach_the_model_in_the_order_of_their_calls():
    uses = [{"type": "tool_use", "id": each, "name": "f"} for each in "ab"]
    results = [{"type": "tool_result", "tool_use_id": each, "content": each} for each in "ba"]
    blocks = Messages({"messages": [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]})
    calls = {"role": "assistant", "tool_calls": [{"id": each, "function": {"name": "f"}} for each in "ab"]}
    answers = [{"role": "tool", "tool_call_id": each, "content": each} for each in "ba"]
    for exchange in (blocks, ChatCompletions({"messages": [calls, *answers]})):
        assert [each["content"] for each in exchange.call().messages] == ["", "a", "b"]


@pytest.mark.parametrize("replay", [False, True])
def test_the_example_agent_fills_a_batch(job, serve, checkpoint, monkeypatch, replay):
    flags = EXAMPLE
    if replay:
        model = checkpoint("qwen3_5_moe")
        monkeypatch.setattr(checkpoint_tokenizer(str(model), False), "chat_template", TEMPLATE)
        flags += f" --hf-checkpoint {model} --use-rollout-routing-replay"
    rollouts = job.open(f"{flags} --rollout-max-response-len 200")
    samples = rollouts.generate(0).samples
    assert [(trained_text(job, each), each.reward) for each in samples] == [(CALL + END + r"\boxed{1}" + END, 1)] * 4
    assert len(rollouts.to_sequences(samples)) == 4


def test_the_example_agents_job_leaves_out_a_group_that_an_engine_failed(job, serve):
    script = job.engine.script
    job.engine.script = lambda prompt, request: (
        Reply("down", status=500) if "q0" in prompt and "tool\n1" in prompt else script(prompt, request)
    )
    samples = job.open(f"{EXAMPLE} --rollout-max-response-len 200").generate(0).samples
    assert [(each.prompt != "q0", each.reward) for each in samples] == [(True, 1)] * 4


def test_an_app_that_a_generator_serves_on_its_own_loop_counts_each_turn_once(job, serve):
    job.write_plugin("""
        import httpx
        from aiohttp import test_utils
        from slime.agent.adapters import OpenAIAdapter
        from slime.rollout.sglang_rollout import GenerateState, get_model_url
        async def generate(args, sample, sampling_params):
            tokenizer, url = GenerateState(args).tokenizer, get_model_url(args, "policy", endpoint="")
            adapter, body = OpenAIAdapter(tokenizer=tokenizer, sglang_url=url), {"messages": [{"role": "user"}]}
            async with test_utils.TestServer(adapter.app) as server, httpx.AsyncClient(trust_env=False) as client:
                await client.post(str(server.make_url("/v1/chat/completions")), json=body, timeout=60)
            return await adapter.finish_session("default", base_sample=sample, reward=1)
    """)
    samples = job.open("--custom-generate-function-path plugin.generate").generate(0).samples
    assert [(each.sampled_turns, each.sampled_token_count) for each in samples] == [(1, len(CALL) + 1)] * 4
