"""What is particular to the Responses API, through OpenAI's client."""

import asyncio
import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from harness.agents import END, JSON_TEMPLATE, agent_tokenizer, served
from harness.scripted_engine import Reply, ScriptedEngine
from slimecp.agents.adapters import OpenAIAdapter, delivery
from slimecp.agents.adapters.response_items import messages_of
from slimecp.sample import Sample
from tests.agents.vendors import Responses

GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
READ = {"type": "function", "name": "read", "parameters": {"type": "object"}, "strict": False}
TOOLS = [READ, {"type": "custom", "name": "patch", "format": GRAMMAR}]
QUESTION = {"role": "user", "content": "q"}


class Served:
    def __init__(self, adapter, engine, url):
        self.adapter, self.engine, self.responses = adapter, engine, Responses(url).client.responses

    def will_write(self, text, *calls):
        calls = [f"<tool_call>\n{json.dumps({'name': name, 'arguments': each})}\n</tool_call>" for name, each in calls]
        self.engine.script = lambda prompt, request: Reply(f"<think>hm</think>{text}{''.join(calls)}{END}")

    def create(self, items=(QUESTION,), **options):
        return self.responses.create(**{"model": "m", "input": list(items), "tools": TOOLS} | options)

    def prompt(self):
        return self.engine.tokenizer.decode(self.engine.requests[-1]["input_ids"])

    def samples(self):
        return asyncio.run(self.adapter.finish_session("s", base_sample=Sample(index=0), reward=1))


@pytest.fixture
def api():
    engine = ScriptedEngine(agent_tokenizer(JSON_TEMPLATE))
    adapter = OpenAIAdapter(tokenizer=engine.tokenizer, sglang_url=engine.url)
    adapter.open_session("s")
    with served(adapter) as url:
        yield Served(adapter, engine, url)
    engine.close()


def result_of(call, text):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": text}


def test_a_stream_has_the_events_and_fields_of_openais_types(api):
    api.will_write("Looking.", ("read", {"path": "é"}), ("patch", {"input": " a\nb\n"}))
    events = [each.to_dict() for each in api.create(stream=True)]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    deltas = [each["delta"] for each in events if each["type"].endswith(".delta")]
    assert deltas == ["hm", "Looking.", '{"path": "é"}', " a\nb\n"]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    final = Response.model_validate(events[-1]["response"])
    assert [each.type for each in final.output] == ["reasoning", "message", "function_call", "custom_tool_call"]
    assert [each["item"] for each in events if each["type"].endswith("item.done")] == events[-1]["response"]["output"]
    assert "regex grammar:\\n[a-z]+" in api.prompt()


@pytest.mark.parametrize("order", ["as given", "results reversed", "each beside its result"])
def test_a_tool_loop_is_one_sample_however_the_items_come_back(api, order):
    tools = [*TOOLS, {"type": "namespace", "name": "git", "tools": [READ]}]
    api.will_write("Looking.", ("patch", {"input": "a"}), ("patch", {"diff": 1}), ("git.read", {}))
    thought, said, *calls = api.create(tools=tools).output
    assert (calls[0].input, calls[1].input, calls[2].namespace, calls[2].name) == ("a", '{"diff": 1}', "git", "read")
    results = [result_of(call, f"result {number}") for number, call in enumerate(calls)]
    rest = {
        "as given": calls + results,
        "results reversed": calls + results[::-1],
        "each beside its result": itertools.chain(*zip(calls, results, strict=True)),
    }[order]
    api.will_write("Done.")
    hurry = {"role": "developer", "content": "Hurry."}
    assert api.create([QUESTION, thought, said, *rest, hurry], tools=tools).output_text == "Done."
    assert [each[0] for each in api.prompt().split("tool\nresult ")[1:]] == ["0", "1", "2"]
    assert "result 2\n\n<system-reminder>\nHurry." in api.prompt()
    assert len(api.samples()) == 1


def test_instructions_and_leading_developer_messages_are_one_system_message():
    parts = [{"type": "input_text", "text": "look"}, {"type": "input_image", "image_url": "data:"}]
    turns = [("developer", "b"), ("user", parts), ("assistant", "c"), ("assistant", "d"), ("system", "e")]
    messages = messages_of("a", [{"role": role, "content": content} for role, content in turns])
    assert [tuple(each.values()) for each in messages] == [
        ("system", "a\n\nb"),
        ("user", "look\n[image omitted]"),
        ("assistant", "c"),
        ("assistant", "d"),
        ("user", "<system-reminder>\ne\n</system-reminder>"),
    ]


def test_a_reply_that_ran_out_of_tokens_is_incomplete(api):
    api.will_write("A long answer.")
    *_, last = api.create(input="q", max_output_tokens=3, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output[0].content[0].text, last.response.output_text) == ("hm", "")
    assert [each.status.value for each in api.samples()] == ["truncated"]


def test_pings_are_events(api, monkeypatch):
    monkeypatch.setattr(delivery, "PING_SECONDS", 0.01)
    api.engine.script = lambda prompt, request: Reply(hang=True)
    with api.create(stream=True) as events:
        assert [each.type for each in itertools.islice(events, 5)] == [
            "response.created",
            *["response.in_progress"] * 4,
        ]


def test_what_is_not_served_is_named(api):
    for options, cause in [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not served"),
        ({"conversation": "conv_1"}, "conversation is not served"),
        ({"background": True}, "background is not served"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format is not served"),
        ({"tools": [{"type": "web_search"}]}, "'web_search' are not served"),
        ({"tools": [READ, READ]}, "two tools are named 'read'"),
        ({"input": [{"id": "item_1"}]}, "'item_reference' are not served"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "'input_file' is not"),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            api.create(stream=True, **options)
        assert cause in refused.value.body["message"]
    assert (api.engine.requests, api.samples()) == ([], [])
