import pytest

from slimecp.errors import UsageError

TEXT = "--loss-type sft_loss --debug-train-only --n-samples-per-prompt 1"


def write_texts(job, *texts, name="prompts.jsonl"):
    job.write_rows(name, [{"input": text, "label": "x"} for text in texts])


def scored(job, sequence):
    return job.tokenizer.decode(sequence.tokens[sequence.prompt_length :][sequence.loss_mask])


def test_every_token_is_scored_and_blank_rows_are_skipped(job):
    end = job.tokenizer.eos_token
    write_texts(job, "a", " \n", f"two words{end}", "", "held out")
    rollouts = job.open(f"{TEXT} --rollout-batch-size 2 --val-size 1 --eval-interval 1")
    sequences = [*rollouts.to_sequences(rollouts.generate(0).samples), *rollouts.validation_sequences()]
    assert [scored(job, each) for each in sequences] == [f"a{end}", f"two words{end}", f"held out{end}"]
    assert {each.prompt_length for each in sequences} == {1}


def test_long_texts_are_cut_and_lose_no_token(job):
    text = " ".join(map(str, range(40)))
    write_texts(job, text, "short")
    write_texts(job, text, name="validation.jsonl")
    flags = "--rollout-max-context-len 16 --rollout-batch-size 1 --val-data validation.jsonl --eval-interval 1"
    rollouts = job.open(f"{TEXT} {flags}")
    *pieces, short = (rollouts.generate(step).samples[0] for step in range(rollouts.dataset_size))
    assert short.prompt == "short"
    assert not any(piece.metadata for piece in pieces)
    for sequences in (rollouts.to_sequences(pieces), rollouts.validation_sequences()):
        assert "".join(scored(job, each) for each in sequences) == text + job.tokenizer.eos_token
        assert all(12 < len(each.tokens) <= 16 for each in sequences)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["text", [{"role": "user", "content": "q"}]], "row 1: .* plain text in every row"),
        ([[{"role": "user", "content": "q"}], ""], "row 2: 'input' is empty"),
        (["", " "], "row 1: 'input' is empty"),
    ],
)
def test_what_is_not_a_corpus_is_refused(job, texts, message):
    write_texts(job, *texts)
    with pytest.raises(UsageError, match=message):
        job.open(TEXT)
