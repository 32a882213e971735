import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from slimecp.data.lengths import longer_than
from slimecp.data.prompt_stream import PromptStream
from slimecp.data.prompts import Prompt, PromptFile, load_prompts
from slimecp.data.tokenizer import checkpoint_tokenizer
from slimecp.errors import UsageError

USER = {"role": "user", "content": "hi"}


@pytest.fixture
def load(tmp_path, checkpoint):
    def load(rows, **options):
        path = tmp_path / "a.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        file = PromptFile("--prompt-data", str(path), **options)
        return load_prompts(file, lambda: checkpoint_tokenizer(str(checkpoint("qwen3")), False))

    return load


def test_the_template_renders_text_and_messages_alike(load):
    prompts = load([{"input": "hi"}, {"input": [USER]}], apply_chat_template=True)
    assert [prompt.content for prompt in prompts] == ["<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"] * 2


def test_tools_and_template_arguments_reach_the_template(load):
    tools = [{"name": "add"}]
    options = {"chat_template": "{{ tools[0].name }} {{ mood }}", "mood": "calm"}
    rows = [{"input": "q", "tools": json.dumps(tools), "metadata": {"id": 4}}]
    (prompt,) = load(rows, apply_chat_template=True, template_kwargs=options)
    assert (prompt.content, prompt.metadata) == ("add calm", {"id": 4, "tools": tools})


def test_the_length_limit_counts_tokens_of_text_and_of_messages(load):
    rows = [{"input": "<|im_end|>" * 40}, {"input": "<|im_end|>" * 41}, {"input": [USER]}, {"input": [USER] * 20}]
    assert [prompt.row for prompt in load(rows, max_tokens=40)] == [1, 3]
    with pytest.raises(UsageError, match=r"all 4 prompts .* longer than the limit of 2 tokens"):
        load(rows, max_tokens=2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "q", "label": 1}, r"there is no key 'input' \(--input-key\); the row has 'question', 'label'"),
        ({"input": "q"}, "there is no key 'label'"),
        ({"input": None, "label": 1}, "'input' .* is null"),
        ({"input": "q", "label": float("nan")}, "'label' .* is null"),
        ({"input": " ", "label": 1}, "'input' is empty"),
        ({"input": 5, "label": 1}, "must be text or a list of messages"),
        ({"input": "\ud83d", "label": 1}, "half of a surrogate pair"),
        ({"input": [USER, "hi"], "label": 1}, r"input\[1\] must be a message"),
        ({"input": [{"from": "human", "text": "hi"}], "label": 1}, "needs text under 'role' and 'content'"),
        ({"input": [{"role": "user", "content": [{"type": "image"}]}], "label": 1}, "not supported"),
        ({"input": "q", "label": 1, "tools": "[{"}, r"'tools' \(--tool-key\) is text that is not valid JSON"),
        ({"input": '[{"role": "user", "content": "a"b"}]', "label": 1}, "looks like a list of messages, but is"),
        ({"input": "q", "label": 1, "metadata": [1]}, "must be an object"),
    ],
)
def test_a_bad_row_names_the_file_the_row_and_the_key(load, row, message):
    with pytest.raises(UsageError, match=rf"--prompt-data: .*a.jsonl, row 2: .*{message}"):
        load([{"input": "q", "label": 0}, row], label_key="label")


@pytest.mark.parametrize("text", ['[{"role": "user", "content": "hi"}] Is this valid JSON?', '[{"name": "Ann"}]'])
def test_a_prompt_that_begins_with_json_stays_text(load, text):
    assert load([{"input": text}])[0].content == text


@pytest.mark.parametrize(
    ("row", "warns"),
    [
        ({"input": "Put it in \boxed{}", "label": "1"}, True),
        ({"input": [{"role": "user", "content": "2 \times 3"}], "label": "6"}, True),
        ({"input": "q", "label": ["\frac12"]}, True),
        ({"input": "for x in y:\n\ttext = x\r\nequal\fPage 2", "label": r"\frac12"}, False),
    ],
)
def test_latex_that_lost_its_backslash_is_warned_of(load, caplog, row, warns):
    load([row], label_key="label")
    assert ("control character" in caplog.text) == warns


def test_the_limit_is_exact_for_long_texts_and_a_huge_one_is_not_read_to_its_end(checkpoint):
    tokenizer, read = checkpoint_tokenizer(str(checkpoint("qwen3")), False), []

    def counting(texts, **options):
        read.extend(map(len, texts))
        return tokenizer(texts, **options)

    texts = ["<|im_end|>" * count for count in (4000, 5000, 5001)]  # the cuts fall inside tokens
    assert list(longer_than(5000, texts, lambda: counting)) == [False, False, True]
    read.clear()
    assert list(longer_than(5000, ["<|im_end|>" * 10**6], lambda: counting)) == [True]
    assert sum(read) < 10**6


def test_an_empty_file_is_an_error(load):
    with pytest.raises(UsageError, match="has no rows"):
        load([])


def test_messages_come_out_of_parquet_and_csv_as_they_went_in(tmp_path):
    messages = [USER, {"role": "assistant", "content": "yes", "step_loss_mask": 0}]
    pyarrow.parquet.write_table(pyarrow.table({"input": [messages]}), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text('input\n"' + json.dumps(messages).replace('"', '""') + '"')
    for name in ("a.parquet", "a.csv"):
        assert load_prompts(PromptFile("--prompt-data", str(tmp_path / name)), None) == [Prompt(1, messages)]


def test_a_checkpoint_without_a_tokenizer_is_named(tmp_path, checkpoint):
    (tmp_path / "config.json").write_text((checkpoint("qwen3") / "config.json").read_text())
    with pytest.raises(UsageError, match=r"--hf-checkpoint: .*tokenizer"):
        checkpoint_tokenizer(str(tmp_path), False)


def test_each_epoch_is_shuffled_from_the_files_order_and_samples_share_nothing():
    stream = PromptStream([Prompt(row, str(row), metadata={"seen": []}) for row in range(5)], shuffle_seed=42)
    groups = [stream.next_group(2) for _ in range(15)]
    for epoch in range(3):
        order = list("01234")
        random.Random(42 + epoch).shuffle(order)
        assert [group[0].prompt for group in groups[5 * epoch : 5 * epoch + 5]] == order
    assert [sample.index for group in groups for sample in group] == list(range(30))
    assert len({id(sample.metadata["seen"]) for group in groups for sample in group}) == 30
