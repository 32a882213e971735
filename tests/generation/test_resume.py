"""The data position across restarts, and saved rollouts."""

from fractions import Fraction

import msgpack
import pytest
import torch

from harness.scripted_engine import Reply
from slimecp.data.prompt_stream import Position
from slimecp.data.state import DataState, read_state, state_path
from slimecp.errors import JobError, UsageError
from slimecp.sample import Sample

FLAGS = "--rollout-shuffle --over-sampling-batch-size 3 --rollout-batch-size 3 --save run --load run"
OWN_SOURCE = """
    from slime.rollout.data_source import RolloutDataSourceWithBuffer
    class Source(RolloutDataSourceWithBuffer):
        def save(self, rollout_id):
            calls.append((rollout_id, self.sample_offset))
            super().save(rollout_id)
        def load(self, rollout_id=None):
            calls.append(rollout_id)
"""


def served(rollouts, ids):
    return [(each.index, each.prompt) for rollout_id in ids for each in rollouts.generate(rollout_id).samples]


@pytest.mark.parametrize("generated_before_the_save", [3, 4])
def test_a_resumed_job_serves_the_same_prompts_across_an_epoch(job, generated_before_the_save):
    expected = served(job.open(FLAGS), range(6))
    rollouts = job.open(FLAGS)
    served(rollouts, range(generated_before_the_save))
    rollouts.save(2)
    resumed = job.open(FLAGS)
    resumed.load(2)
    assert served(resumed, range(3, 6)) == expected[18:]
    assert [path.name for path in (job.folder / "run/rollout").iterdir()] == ["data_state_0000002.msgpack"]


@pytest.mark.parametrize("generated_before_the_save", [2, 3])
def test_a_source_with_its_own_save_is_saved_once_and_in_time(job, generated_before_the_save):
    job.write_plugin(OWN_SOURCE)
    rollouts = job.open(f"{FLAGS} --save-interval 2 --data-source-path plugin.Source")
    rollouts.load(-1)
    served(rollouts, range(generated_before_the_save))
    rollouts.save(1)
    assert job.calls == [-1, (1, 6)]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "is missing"), (b"\x85\xa8posit", "is damaged"), (msgpack.packb({"format_version": 3}), "version 3")],
)
def test_unusable_state_is_an_error(job, content, message):
    path = state_path(job.folder / "run", 4)
    path.parent.mkdir(parents=True)
    if content:
        path.write_bytes(content)
    with pytest.raises(UsageError, match=f"{path.name} .*{message}"):
        job.open(FLAGS).load(4)


def test_a_flipped_bit_in_the_state_is_refused_or_changes_nothing(tmp_path):
    state, path = DataState(Position(1, 2, 3, 4), 10, {"seen": 7}, [[Sample(tokens=[5, 6])]]), tmp_path / "state"
    for position in range(len(state.encode())):
        content = bytearray(state.encode())
        content[position] ^= 1
        path.write_bytes(content)
        try:
            assert read_state(path) == state
        except UsageError as error:
            assert str(path) in str(error)


def test_a_failed_save_is_named(job):
    rollouts = job.open(FLAGS)
    (job.folder / "run").write_text("a file where the folder should be")
    with pytest.raises(JobError, match="cannot save the data position"):
        rollouts.save(0)


def test_a_saved_rollout_is_replayed_without_engines(job):
    job.write_plugin("""
        import numpy
        async def reward(args, sample):
            sample.extra = {"steps": numpy.arange(2), "client": ValueError("odd")}
            return numpy.float64(sample.index)
    """)
    job.engine.script = lambda prompt, request: Reply("abc")
    evaluation = "--eval-interval 1 --eval-prompt-data set prompts.jsonl@[:1]"
    rollouts = job.open(f"--custom-rm-path plugin.reward --dump-details dumps {evaluation}")
    original = rollouts.generate(0).samples
    rollouts.evaluate(0)
    assert len(torch.load(job.folder / "dumps/rollout_data/eval_0.pt")["samples"]) == 1

    replayed = job.open("--load-debug-rollout-data dumps/rollout_data/{rollout_id}.pt").generate(0).samples
    assert replayed == original
    assert replayed[0].extra == {"steps": [0, 1], "client": "odd"}


def test_a_replay_file_must_exist_and_hold_plain_data(job):
    with pytest.raises(UsageError, match=r"0\.pt does not exist"):
        job.open("--load-debug-rollout-data {rollout_id}.pt")
    torch.save({"samples": [Fraction(1, 2)]}, job.folder / "0.pt")
    with pytest.raises(UsageError, match="more than plain data"):
        job.open("--load-debug-rollout-data {rollout_id}.pt").generate(0)
