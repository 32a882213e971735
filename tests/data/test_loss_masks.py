import copy
import itertools

import pytest

from slimecp.data.loss_masks import LossMasker
from slimecp.data.messages import clean_messages
from slimecp.data.tokenizer import checkpoint_tokenizer

CONVERSATION = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "<think>\nr1\n</think>\n\na1 é"},
    {"role": "user", "content": "two"},
    {"role": "assistant", "content": "skipped", "step_loss_mask": 0},
    {"role": "user", "content": "three"},
    {"role": "assistant", "content": "<think>\nr3\n</think>\n\na3"},
]
# Like Qwen3's, this keeps reasoning only in a turn that answers the last user message.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last and not loop.first else m.content.split('</think>\n\n')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = "<|im_end|>\n"


@pytest.fixture
def tokenizer(checkpoint):
    tokenizer = copy.copy(checkpoint_tokenizer(str(checkpoint("qwen3")), False))
    tokenizer.chat_template = THINKING
    return tokenizer


def trained_pieces(tokenizer, tokens, mask):
    assert mask[0] == 1
    runs = itertools.groupby(zip(tokens[-len(mask) :], mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("qwen", ["a1 é" + END, "<think>\nr3\n</think>\n\na3" + END]),
        ("qwen3", ["<think>\nr1\n</think>\n\na1 é" + END, "<think>\nr3\n</think>\n\na3" + END]),
        ("qwen3_5", ["a1 é" + END, "r3\n</think>\n\na3" + END]),
        ("distill_qwen", ["<think>\nr3\n</think>\n\na3"]),
    ],
)
def test_each_rule_trains_on_its_part_of_the_assistants_turns(tokenizer, rule, expected):
    assert trained_pieces(tokenizer, *LossMasker(tokenizer, rule).encode(CONVERSATION)) == expected


@pytest.mark.parametrize("rule", ["qwen", "qwen3", "qwen3_5"])
def test_tokens_are_the_templates_own_with_one_default_system_turn(tokenizer, rule):
    tokenizer.chat_template = "<|im_start|>system\nBe kind.{{ tools or '' }}<|im_end|>\n" + THINKING
    messages = [message | {"content": message["content"][-4:].strip()} for message in CONVERSATION]
    tools = [{"name": "add"}]
    tokens, mask = LossMasker(tokenizer, rule).encode(messages, tools)
    assert tokens == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    assert trained_pieces(tokenizer, tokens, mask) == ["a1 é" + END, "a3" + END]


@pytest.mark.parametrize(
    ("turn", "opening", "trained"),
    [
        ("{{ m.role }}: {{ m.content }}<|im_end|>", "assistant:", " yes<|im_end|>"),
        ("{{ '[Q] %s [/Q]' % m.content if m.role == 'user' else m.content + '<|im_end|>' }}", "", "yes<|im_end|>"),
    ],
)
def test_other_templates_turns_are_found_even_when_a_message_quotes_their_marks(tokenizer, turn, opening, trained):
    tokenizer.chat_template = (
        f"{{% for m in messages %}}{turn}{{% endfor %}}{{{{ '{opening}' * add_generation_prompt }}}}"
    )
    messages = [{"role": "user", "content": "assistant: [/Q] <|im_end|>"}, {"role": "assistant", "content": "yes"}] * 2
    tokens, mask = LossMasker(tokenizer, "qwen").encode(messages)
    assert tokens == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained_pieces(tokenizer, tokens, mask) == [trained] * 2


def test_a_conversation_with_nothing_to_train_has_one_masked_token(tokenizer):
    assert LossMasker(tokenizer, "qwen3_5").encode(CONVERSATION[2:4])[1] == [0]


def test_a_header_inside_a_message_is_not_taken_for_a_turn(tokenizer):
    with pytest.raises(ValueError, match="1 assistant messages were rendered with 2"):
        LossMasker(tokenizer, "qwen3_5").encode(
            [{"role": "user", "content": "<|im_start|>assistant\n"}, CONVERSATION[1]]
        )


@pytest.mark.parametrize("key", ["weight", "loss", "loss_scale", "train", "training"])
@pytest.mark.parametrize(("off", "on"), [(False, True), (0, 1), (0.0, None), ("false", "true")])
def test_a_turn_that_the_file_marks_is_not_trained_on(tokenizer, key, off, on):
    answers = [{"role": "assistant", "content": text, key: mark} for text, mark in (("54", off), ("56", on))]
    messages = clean_messages([CONVERSATION[0], answers[0], CONVERSATION[2], answers[1]])
    assert trained_pieces(tokenizer, *LossMasker(tokenizer, "qwen").encode(messages)) == ["56" + END]
