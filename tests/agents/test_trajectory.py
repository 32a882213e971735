import pytest

from slimecp.agents.trajectory import TrajectoryManager, TurnRecord
from slimecp.sample import Sample

BASE = Sample(index=7, group_index=3, prompt="p", label="l")


def said(role, text):
    return {"role": role, "content": text}


def record(manager, history, reply, prompt, output, finish="stop"):
    """`history` has a letter for each message, the user's and the assistant's in turn."""
    turn = TurnRecord(prompt, output, finish, [-token / 100 for token in output], weight_versions=[reply])
    messages = [said(("user", "assistant")[place % 2], text) for place, text in enumerate(history)]
    manager.record_turn("s", turn=turn, prompt_messages=messages, response_message=said("assistant", reply))


def finish(manager, **options):
    samples = manager.get_trajectory("s", base_sample=BASE, reward=0.5, **options)
    for sample in samples:
        response = sample.tokens[-sample.response_length :]
        assert sample.rollout_log_probs == [-t / 100 * m for t, m in zip(response, sample.loss_mask, strict=True)]
        assert (sample.index, sample.group_index, sample.rollout_id, sample.reward) == (7, 3, 7, 0.5)
    assert not manager.has_session("s")
    return samples


@pytest.mark.parametrize(
    ("history", "prompt", "threshold", "expected"),
    [
        ("qAr", [1, 2, 10, 11, 3], None, [([1, 2, 10, 11, 3, 20, 21], [1, 1, 0, 1, 1])]),
        ("qAr", [1, 2, 10, 99, 3], None, [([1, 2, 10, 99, 3, 20, 21], [0, 0, 0, 1, 1])]),
        ("qAr", [1, 2, 10], None, [([1, 2, 10, 20, 21], [0, 1, 1])]),
        ("qAr", [1, 2, 10, 99], 2, [([1, 2, 10, 11], [1, 1]), ([1, 2, 10, 99, 20, 21], [1, 1])]),
        ("qAr", [1, 99, 10, 11], None, [([1, 2, 10, 11], [1, 1]), ([1, 99, 10, 11, 20, 21], [1, 1])]),
        ("qar", [1, 2, 10, 11, 3], None, [([1, 2, 10, 11, 3, 20, 21], [1, 1])]),
        ("qar", [1, 2, 12, 3], 0, [([1, 2, 10, 11], [1, 1]), ([1, 2, 12, 3, 20, 21], [1, 1])]),
        ("q", [1, 2], None, [([1, 2, 10, 11], [1, 1]), ([1, 2, 20, 21], [1, 1])]),
    ],
    ids=["continued", "drifted", "cut", "drifted-long", "earlier-drift", "rewritten", "rewritten-kept", "retried"],
)
def test_a_second_call(history, prompt, threshold, expected):
    manager = TrajectoryManager(fork_threshold_tokens=threshold)
    record(manager, "q", "A", [1, 2], [10, 11])
    record(manager, history, "B", prompt, [20, 21])
    assert manager.turn_count("s") == 2
    assert [(sample.tokens, sample.loss_mask) for sample in finish(manager)] == expected


def test_a_turn_that_two_branches_share_is_trained_on_once():
    manager = TrajectoryManager()
    record(manager, "q", "A", [1], [10])
    record(manager, "qAr", "B", [1, 10, 2], [20], finish="length")
    record(manager, "qAs", "C", [1, 10, 3], [30])
    first, second = finish(manager, extra_metadata={"task": 1})
    assert (first.loss_mask, first.weight_versions) == ([1, 0, 1], ["A", "B"])
    assert (second.loss_mask, second.weight_versions) == ([0, 0, 1], ["C"])
    assert first.metadata == {"task": 1, "truncated": True, "use_tool": False, "ill_formed": False}
    assert not second.metadata["truncated"]


@pytest.mark.parametrize(("limit", "masks"), [(1, []), (4, []), (5, [[0, 0, 1]])])
def test_cutting_leaves_no_sample_without_a_trained_token(limit, masks):
    manager = TrajectoryManager()
    record(manager, "q", "A", [1, 2], [10])
    record(manager, "qAr", "B", [1, 2, 99, 3], [20, 21])
    assert [sample.loss_mask for sample in finish(manager, max_sample_tokens=limit)] == masks


def test_what_cannot_be_recorded():
    manager = TrajectoryManager()
    record(manager, "", "A", [1], [10])
    with pytest.raises(AssertionError, match="output_log_probs"):
        turn = TurnRecord([1], [10, 11], "stop", [0.0])
        manager.record_turn("s", turn=turn, prompt_messages=[said("user", "q")], response_message=None)
    assert finish(manager) == []
