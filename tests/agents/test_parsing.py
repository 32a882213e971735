"""What an agent gets of what the model wrote, with the parsers that its template leads to."""

import json

import numpy as np
import pytest

from harness.agents import END, JSON_TEMPLATE, XML_TEMPLATE, agent_tokenizer
from slimecp.agents.parsing import parse_model_output, parse_xml_tool_uses
from slimecp.agents.reply_format import ReplyFormat
from slimecp.agents.session import Sampled
from slimecp.errors import UsageError

PLAIN_TEMPLATE = JSON_TEMPLATE.replace("think", "muse")
ALWAYS_REASONS = JSON_TEMPLATE.partition("{% if add_generation_prompt %}")[0] + (
    r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
)
BARE_JSON = JSON_TEMPLATE.replace("<tool_call>{{ '\n' }}", "").replace("{{ '\n' }}</tool_call>", "")


def xml(value="ls", name="run"):
    return f"<tool_call>\n<function={name}>\n<parameter=x>\n{value}\n</parameter>\n</function>\n</tool_call>"


def as_json(value="ls", name="run"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'x': value}})}\n</tool_call>"


def tools(schema=None, **more):
    parameters = {"type": "object", "properties": {"x": schema or {"type": "string"}}, **more}
    return [{"type": "function", "function": {"name": "run", "parameters": parameters}}]


def read(template, text, **options):
    tokenizer = agent_tokenizer(template)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "q"}], add_generation_prompt=True, **options)
    tokens = np.array(tokenizer.encode(text))
    sampled = Sampled(tokens, np.zeros(len(tokens)), "stop" if text.endswith(END) else "length")
    output = ReplyFormat.of(tokenizer, None, None).read(np.array(prompt["input_ids"]), sampled, tools(), ()).output
    return output.reasoning, output.text, [use["input"]["x"] for use in output.tool_uses], output.ill_formed


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        (XML_TEMPLATE, "qwen3_coder"),
        (JSON_TEMPLATE, "qwen"),
        (PLAIN_TEMPLATE, "qwen"),
        (ALWAYS_REASONS, "qwen"),
        (BARE_JSON, "llama3"),
    ],
    ids=["xml", "json", "no reasoning", "always reasons", "no tags"],
)
def test_the_tool_parser_is_one_that_reads_what_the_template_writes(template, parser):
    assert ReplyFormat.of(agent_tokenizer(template), None, "auto").tool_parser == parser


def test_a_parser_that_sglang_lacks_is_refused_at_once():
    with pytest.raises(UsageError, match=r"no 'qwen4'.*qwen3_coder"):
        ReplyFormat.of(agent_tokenizer(XML_TEMPLATE), "qwen4", None)


@pytest.mark.parametrize(
    ("template", "call", "opening"),
    [(XML_TEMPLATE, xml, ""), (JSON_TEMPLATE, as_json, "<think>\n")],
    ids=["xml", "json"],
)
def test_only_whole_calls_outside_the_reasoning_are_run(template, call, opening):
    draft, half, unknown = f"Perhaps {call('rm')} but no.", call("rm -r /tmp/x")[:-30], call(name="fly")
    for text, expected in {
        f"{draft}</think>Now.\n{call()}\nAnd then\n{call('pwd')}{END}": (
            draft,
            "Now.\n\nAnd then",
            ["ls", "pwd"],
            False,
        ),
        draft: (draft, "", [], False),
        draft + END: (draft, "", [], False),
        f"hm {call()}": (f"hm {call()}", "", [], False),
        f"hm\n{call()}{END}": ("hm", "", ["ls"], False),  # it forgot to close the reasoning, and ended its turn
        f"hm</think>{half}": ("hm", half.strip(), [], True),
        f"hm</think>{call()}\n{half}": ("hm", half.strip(), ["ls"], True),
        f"hm</think>{unknown}\n{call()}{END}": ("hm", unknown, ["ls"], True),
        f"hm</think><tool_call>\n3\n</tool_call>{END}": ("hm", "<tool_call>\n3\n</tool_call>", [], True),
    }.items():
        assert read(template, opening + text) == expected


def test_a_tag_that_is_only_talked_of_is_text():
    text = "Write <think> and then </think>."
    assert read(XML_TEMPLATE, text + END, enable_thinking=False)[:2] == ("", text)
    assert read(PLAIN_TEMPLATE, text + END)[:2] == ("", text)
    assert read(JSON_TEMPLATE, "Write <think>." + END)[:2] == ("", "Write <think>.")
    assert read(PLAIN_TEMPLATE, f"<think>{as_json()}</think>No.{END}")[1:3] == ("No.", [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "    return 1\n", "    return 1\n"),
        ({"type": "integer"}, "2.0", 2),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "nan", "nan"),
        ({"type": "number"}, "9007199254740993", 9007199254740993),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "maybe", "maybe"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "integer"}, {"type": "array"}]}, "[1]", [1]),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "array"}, "['a']", ["a"]),
        ({"$ref": "#/$defs/node"}, '{"next": null}', {"next": None}),
    ],
)
def test_an_xml_argument_has_the_type_of_its_schema(schema, written, value):
    definitions = {"$defs": {"node": {"anyOf": [{"type": "object"}, {"$ref": "#/$defs/node"}]}}}
    options = {"tool_parser_name": None, "reasoning_parser_name": None}
    (use,) = parse_model_output(xml(written), tools_schema=tools(schema, **definitions), **options).tool_uses
    assert (use["input"]["x"], type(use["input"]["x"])) == (value, type(value))


def test_slimes_names_read_output_without_its_prompt():
    text = f"hm</think>\n\nLet me see.\n{as_json()}"
    parsed = parse_model_output(text, tools_schema=tools(), tool_parser_name="qwen", reasoning_parser_name="qwen3")
    uses = [{"name": "run", "input": {"x": "ls"}}]
    assert (parsed.reasoning, parsed.text, parsed.tool_uses) == ("hm", "Let me see.", uses)
    assert parse_xml_tool_uses("See. " + xml(" ls "), tools()) == ("See. ", uses)
