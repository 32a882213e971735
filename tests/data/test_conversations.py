"""One conversation, saved in every way, gives the tokens that its chat template gives when it is served."""

import copy
import json
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from slimecp.data.loss_masks import LossMasker
from slimecp.data.prompts import PromptFile, load_prompts
from slimecp.data.tokenizer import checkpoint_tokenizer
from slimecp.errors import UsageError

RELEASED = Path(__file__).parents[3] / "shared" / "cases" / "files"
# Like Qwen's: results in a row share a turn, only strings are content, and other roles vanish.
OWN = (
    "{{ tools | tojson }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}{{ '\n' + m.content }}"
    "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
    "{% elif m.role in ('user', 'assistant') %}<|im_start|>{{ m.role }}\n{{ m.content if m.content is string }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def row(tool, *arguments):
    calls = [{"type": "function", "function": {"name": tool, "arguments": each}} for each in arguments]
    schema = {"type": "object", "properties": {key: {"type": "string", "default": None} for key in arguments[0]}}
    messages = [
        {"role": "user", "content": f'It\'s "{tool}" time,\nné?'},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "content": f"result {number}"} for number in range(len(calls))),
        {"role": "assistant", "content": "Done."},
    ]
    return {"input": messages, "tools": [{"type": "function", "function": {"name": tool, "parameters": schema}}]}


POOLS = []  # a pool must outlive every buffer that came from it
ROWS = [row("bake", {"loaf": "rye"}, {"loaf": "spelt"}), row("brew", {"leaf": "mint"})]


def as_api_log(message):
    logged = copy.deepcopy(message) | {"name": None}
    text = message["content"]
    logged["content"] = [{"type": "text", "text": part} for part in (text[:2], text[2:])] if text else None
    for call in logged.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], separators=(",", ":"))
    return logged


def as_sharegpt(message):
    if calls := message.get("tool_calls"):
        return {"from": "function_call", "value": json.dumps([call["function"] for call in calls])}
    speaker = {"user": "human", "assistant": "gpt", "tool": "observation"}[message["role"]]
    return {"from": speaker, "value": message["content"]}


def jsonl(path, rows, change=list):
    path.write_text("".join(json.dumps(each | {"input": change(each["input"])}) + "\n" for each in rows))


def parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def parquet_then_csv(path, rows):
    parquet(path, rows)
    pandas.read_parquet(path).assign(tools=[json.dumps(each["tools"]) for each in rows]).to_csv(path)


WRITERS = {
    "clean.jsonl": jsonl,
    "api.jsonl": lambda path, rows: jsonl(path, rows, lambda messages: list(map(as_api_log, messages))),
    "sharegpt.jsonl": lambda path, rows: jsonl(path, rows, lambda messages: list(map(as_sharegpt, messages))),
    "dumped.jsonl": lambda path, rows: jsonl(path, rows, json.dumps),
    "each-dumped.jsonl": lambda path, rows: jsonl(path, rows, lambda messages: list(map(json.dumps, messages))),
    "padded.parquet": parquet,
    "pandas.csv": lambda path, rows: pandas.DataFrame(rows).to_csv(path),
    "numpy.csv": parquet_then_csv,
}


@pytest.fixture(params=["own", "qwen2_5", "qwen3", "qwen3_5_think"])
def tokenizer(request, checkpoint):
    released = RELEASED / f"{request.param}.jinja"
    if request.param != "own" and not released.exists():
        pytest.skip("Qwen's released templates are not beside the project")
    tokenizer = copy.copy(checkpoint_tokenizer(str(checkpoint("qwen3")), False))
    tokenizer.chat_template = OWN if request.param == "own" else released.read_text()
    return tokenizer


def load(path, tokenizer, **options):
    return load_prompts(PromptFile("--prompt-data", str(path), **options), lambda: tokenizer)


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_gives_the_served_tokens(tmp_path, tokenizer, name):
    WRITERS[name](tmp_path / name, ROWS)
    served = [tokenizer.apply_chat_template(each["input"], tools=each["tools"])["input_ids"] for each in ROWS]
    for rule in ("qwen", "qwen3", "qwen3_5"):
        masker = LossMasker(tokenizer, rule)
        encoded = [masker.encode(each.content, each.tools) for each in load(tmp_path / name, tokenizer)]
        assert [tokens for tokens, _ in encoded] == served
        tokens, mask = encoded[0]
        trained = tokenizer.decode([token for token, kept in zip(tokens[-len(mask) :], mask, strict=True) if kept])
        assert [word in trained for word in ("spelt", "Done.<|im_end|>", "result", "<|im_start|>")] == [1, 1, 0, 0]


def test_a_message_that_the_template_drops_is_named_with_its_row_and_role(tmp_path, tokenizer):
    messages = [{"role": "developer", "content": "Done."}, *ROWS[0]["input"]]
    jsonl(tmp_path / "a.jsonl", [ROWS[0], {"input": messages}])
    with pytest.raises(UsageError, match=r"row 2: .*'developer'"):
        load(tmp_path / "a.jsonl", tokenizer, apply_chat_template=True)
    with pytest.raises(ValueError, match="'developer'"):
        LossMasker(tokenizer, "qwen").encode(messages)


def test_a_parquet_file_of_long_rows_is_never_held_whole(tmp_path):
    group = pyarrow.Table.from_pylist([{"input": [{"role": "user", "content": "x" * 2**18}]}] * 512)
    pyarrow.parquet.write_table(group, tmp_path / "a.parquet")
    del group
    pool, usual = pyarrow.proxy_memory_pool(pyarrow.default_memory_pool()), pyarrow.default_memory_pool()
    POOLS.append(pool)
    pyarrow.set_memory_pool(pool)
    try:
        assert len(load(f"{tmp_path}/a.parquet@[-2:]", None)) == 2
    finally:
        pyarrow.set_memory_pool(usual)
    assert 0 < pool.max_memory() < 2**26  # half of the file's text
