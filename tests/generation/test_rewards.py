import asyncio
import itertools
from argparse import Namespace

import psutil
import pytest

from harness.scripted_engine import Reply
from slimecp.errors import JobError, UsageError
from slimecp.generation.samples.rewards import async_rm
from slimecp.graders import dapo
from slimecp.graders.math import checker as math_checker
from slimecp.sample import Sample


@pytest.fixture(autouse=True, scope="module")
def no_worker_outlives_the_tests():
    yield
    math_checker.stop_workers()
    assert not [child for child in psutil.Process().children() if "math/worker.py" in " ".join(child.cmdline())]


def grading(rm_type, response, label, **metadata):
    return async_rm(Namespace(rm_type=rm_type), Sample(response=response, label=label, metadata=metadata))


def grade(*args, **metadata):
    return asyncio.run(grading(*args, **metadata))


@pytest.mark.parametrize(
    ("rm_type", "response", "label"),
    [
        ("math", r"\boxed{42}", 42),
        ("math", r"\boxed{0.0000001}", 1e-7),
        ("math", r"\boxed{0.3}", 0.1 + 0.2),
        ("math", r"\boxed{7}", ["6", 7]),
        ("f1", "the Big Apple", ["New York", "Big Apple"]),
        ("f1", "1969", 1969.0),
        ("gpqa", "Answer: B", 1),
    ],
)
def test_labels_that_are_not_text(rm_type, response, label):
    assert grade(rm_type, response, label) == 1


@pytest.mark.parametrize(
    ("rm_type", "label", "message"),
    [
        ("math", {"ground_truth": "1"}, "is an object; .* --label-key COLUMN.ground_truth"),
        ("dapo --reward-key score", "{'target': '1'}", "is an object"),
        ("f1", [["a"]], "must be text, a number or a list of them"),
        ("f1", [], "empty list"),
        ("gpqa", 11, "not one of the letters"),
        ("gpqa", ["A"], "must be text"),
    ],
)
def test_a_label_that_the_grader_cannot_use_stops_the_job_at_its_start(job, rm_type, label, message):
    job.write_rows("prompts.jsonl", [{"input": "q", "label": "A"}, {"input": "q", "label": label}])
    with pytest.raises(UsageError, match=f"row 2: .*{message}"):
        job.open(f"--rm-type {rm_type}")


def test_a_dotted_key_reaches_into_an_object(job):
    job.write_rows("prompts.jsonl", [{"input": "q", "reward_model": {"ground_truth": "56"}}] * 2)
    job.engine.script = lambda prompt, request: Reply(r"\boxed{56}")
    samples = job.open("--label-key reward_model.ground_truth").generate(0).samples
    assert {sample.reward for sample in samples} == {1}


@pytest.mark.parametrize(("ending", "warns"), [("<think>\n\n</think>\n\n", True), ("<think>\n", False)])
def test_deepscaler_warns_when_thinking_is_off(job, caplog, ending, warns):
    job.write_rows("prompts.jsonl", [{"input": f"q{ending}", "label": "1"}] * 2)
    job.open("--rm-type deepscaler")
    assert ("thinking is off" in caplog.text) == warns


@pytest.mark.parametrize(("stop", "flag"), [("END", "--rollout-stop END"), ("X", "--rollout-stop-token-ids {}")])
def test_no_grader_sees_what_stopped_the_response(job, stop, flag):
    job.write_rows("prompts.jsonl", [{"input": "q", "label": "Oslo"}] * 2)
    job.engine.script = lambda prompt, request: Reply(f"Oslo{stop}")
    stop_id = job.tokenizer.encode(stop, add_special_tokens=False)[-1]
    samples = job.open(f"--rm-type f1 {flag.format(stop_id)}").generate(0).samples
    assert {(sample.reward, sample.response) for sample in samples} == {(1, f"Oslo{stop}")}


def test_metadata_chooses_the_grader_and_gives_the_choices():
    metadata = {"rm_type": "gpqa", "choices": ["red dwarf", "white dwarf"]}
    args = Namespace(rm_type="math")
    rewards = [
        asyncio.run(async_rm(args, Sample(response=response, label="White dwarf", metadata=metadata)))
        for response in ("Option B", "Option A", "surely a white dwarf", "C", "red dwarf, white dwarf")
    ]
    assert rewards == [1, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("response", "prediction", "score"),
    [
        ("Answer: 3\nANSWER: x = $1,200$ dollars<|im_end|>", "1200", 1),
        (r"answer: \boxed{\text{1200}}", "1200", 1),
        ("Answer: 1201", "1201", -1),
        ("Answer: 1200" + "\n" * 300, "[INVALID]", -1),
    ],
)
def test_dapo(response, prediction, score):
    assert grade("dapo", response, "1200.0") == {"score": score, "acc": score == 1, "pred": prediction}


def test_strict_dapo_compares_the_last_box_literally():
    assert [dapo.compute_score(r"\boxed{7}", label, strict_box_verify=True)["acc"] for label in ("7", "7.0")] == [1, 0]


def test_an_endless_answer_counts_as_wrong_while_the_loop_runs_on(monkeypatch, caplog):
    monkeypatch.setattr(math_checker, "TIME_LIMIT_SECONDS", 0.5)

    async def grade_and_tick():
        reward, ticks = asyncio.create_task(grading("math", r"\boxed{9^{9^{9^{9}}}+1}", r"\pi")), 0
        while not reward.done():
            ticks += await asyncio.sleep(0.001, result=1)
        return reward.result(), ticks

    reward, ticks = asyncio.run(grade_and_tick())
    assert (reward, ticks > 2) == (0, True)
    assert "No verdict" in caplog.text
    monkeypatch.undo()
    assert grade("math", r"\boxed{\sqrt{4}}", "2") == 1


def test_remote_reward_is_retried_ten_times(job):
    replies = itertools.chain([Reply(status=500)] * 2, [Reply("0.25")], itertools.repeat(Reply("down", status=500)))
    job.engine.script = lambda prompt, request: next(replies)
    args, sample = (
        Namespace(rm_type="remote_rm", rm_url=f"{job.engine.url}/raw"),
        Sample(prompt="p", response="r<|im_end|>"),
    )
    assert asyncio.run(async_rm(args, sample)) == 0.25
    assert job.engine.requests[0] == {"prompt": "p", "response": "r", "label": None}
    with pytest.raises(JobError, match="--rm-url failed 10 times: status 500: down"):
        asyncio.run(async_rm(args, sample))
