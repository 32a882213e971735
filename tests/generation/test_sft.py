import pytest

from slimecp.errors import UsageError

SFT = (
    "--rollout-function-path slime.rollout.sft_rollout.generate_rollout --debug-train-only --loss-type sft_loss "
    "--disable-compute-advantages-and-returns --n-samples-per-prompt 1 --loss-mask-type qwen3_5"
)


def conversations(names):
    return [
        {"input": [{"role": "user", "content": "q"}, {"role": "assistant", "content": name}], "label": ""}
        for name in names
    ]


def trained_texts(job, sequences):
    texts = [job.tokenizer.decode(each.tokens[each.prompt_length :][each.loss_mask]) for each in sequences]
    return [text.removesuffix("<|im_end|>\n") for text in texts]


def test_held_out_rows_are_never_trained_on(job):
    job.write_rows("prompts.jsonl", conversations("abcde"))
    rollouts = job.open(f"{SFT} --val-size 2 --eval-interval 1 --rollout-batch-size 4")
    assert rollouts.dataset_size == 3
    assert trained_texts(job, rollouts.to_sequences(rollouts.generate(0).samples)) == list("abca")
    assert trained_texts(job, rollouts.validation_sequences()) == list("de")
    assert rollouts.evaluate(0) == {}


@pytest.mark.parametrize(("answer", "warns"), [({"reasoning_content": "hmm"}, True), ({}, False)])
def test_reasoning_that_the_template_leaves_out_is_warned_of(job, caplog, answer, warns):
    rows = conversations("ab")
    rows[1]["input"][1] |= answer
    job.write_rows("prompts.jsonl", rows)
    job.open(SFT)
    assert ("leaves out reasoning in 1 rows, first row 2" in caplog.text) == warns


def test_a_validation_file_is_optional(job):
    job.write_rows("prompts.jsonl", conversations("ab"))
    job.write_rows("validation.jsonl", conversations("z"))
    assert job.open(SFT).validation_sequences() == []
    rollouts = job.open(f"{SFT} --val-data validation.jsonl --eval-interval 1")
    assert (rollouts.dataset_size, trained_texts(job, rollouts.validation_sequences())) == (2, ["z"])


@pytest.mark.parametrize(
    ("extra_rows", "flags", "message"),
    [
        ([{"input": "text", "label": ""}], "", "row 3: .* list of messages"),
        ([{"input": [{"role": "user", "content": "q"}], "label": ""}], "", "row 3: .* the assistant answers"),
        (conversations(["<|im_start|>assistant\n"]), "", "row 3: --loss-mask-type qwen3_5 failed"),
        ([], "--apply-chat-template", "must be left out"),
        ([], "--val-size 2 --eval-interval 1", "leaves none"),
    ],
)
def test_mistakes_are_found_at_start(job, extra_rows, flags, message):
    job.write_rows("prompts.jsonl", conversations("ab") + extra_rows)
    with pytest.raises(UsageError, match=message):
        job.open(f"{SFT} {flags}")
