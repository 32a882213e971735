import asyncio
import itertools
from argparse import Namespace

import psutil
import pytest

from harness.scripted_engine import Reply
from slimecp.errors import JobError
from slimecp.plugins.rewards import async_rm, dapo, math_checker
from slimecp.sample import Sample


@pytest.fixture(autouse=True, scope="module")
def no_worker_outlives_the_tests():
    yield
    math_checker.stop_workers()
    assert not [child for child in psutil.Process().children() if "math_worker" in " ".join(child.cmdline())]


def grading(rm_type, response, label, **metadata):
    return async_rm(Namespace(rm_type=rm_type), Sample(response=response, label=label, metadata=metadata))


def grade(*args, **metadata):
    return asyncio.run(grading(*args, **metadata))


@pytest.mark.parametrize(
    ("answer", "label", "expected"),
    [
        ("42", 42, 1),
        ("42", r"so \boxed{42}", 1),
        ("1,000", "1000.0", 1),
        ("070", "70", 1),
        ("0.0000001", 1e-7, 1),
        ("7", ["6", "7"], 1),
        ("41", "42", 0),
        ("", "", 0),
        (r"\dfrac{1}{2}", "0.5", 1),
        (r"\frac12", "1/2", 1),
        (r"\frac{2}{4}", r"\frac{1}{2}", 1),
        (r"2\sqrt3", r"\sqrt{12}", 1),
        ("x = 3", "3", 1),
        (r"90^\circ", "90", 1),
        (r"\$18", "18", 1),
        (r"5\text{ cm}", "5", 1),
        (r"\left(1, 2\right)", "(1,2)", 1),
        (r"\{1, 2\}", r"\{2,1\}", 1),
        ("(x+1)^2", "$x^2+2x+1$", 1),
        ("(1, 2]", "(1,2)", 0),
        (r"\frac{1}{3}", "0.3", 0),
        ("3 or 4", "4", 0),
    ],
)
def test_math(answer, label, expected):
    reward = grade("math", rf"first \boxed{{99}}, then \boxed{{{answer}}}.", label)
    assert (reward, type(reward)) == (expected, int)


@pytest.mark.parametrize(
    ("rm_type", "response", "label", "expected"),
    [
        ("math", "it is 42", "42", 0),
        ("math", r"\boxed{42} no, \boxed{4", "42", 0),
        ("deepscaler", r"\boxed{1}</think>\boxed{2}", "2", 1),
        ("deepscaler", r"\boxed{2}</think>done", "2", 0),
        ("deepscaler", r"###Response \boxed{2}", "2", 1),
        ("deepscaler", r"\boxed{2}", "2", 0),
        ("f1", "The red, red fox", "a red fox", 0.8),
        ("f1", "yes indeed", "yes", 0),
        ("boxed_f1", r"many words \boxed{red fox}", "red fox", 1),
        ("gpqa", "A is tempting</think>The answer is (C). Not D.", "C", 1),
        ("gpqa", "The answer is a guess: B", 1, 1),
        ("gpqa", "Answer: b", "B", 1),
        ("gpqa", "B is correct, unlike A", "A", 0),
        ("gpqa", "", "A", 0),
    ],
)
def test_other_graders(rm_type, response, label, expected):
    assert grade(rm_type, response, label) == pytest.approx(expected)


def test_metadata_chooses_the_grader_and_gives_the_choices():
    metadata = {"rm_type": "gpqa", "choices": ["red dwarf", "white dwarf"]}
    args = Namespace(rm_type="math")
    rewards = [
        asyncio.run(async_rm(args, Sample(response=response, label="White dwarf", metadata=metadata)))
        for response in ("Option B", "Option A", "surely a white dwarf", "C")
    ]
    assert rewards == [1, 0, 1, 0]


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
        reward, ticks = asyncio.create_task(grading("math", r"\boxed{9^{9^{9^{9}}}+1}", "2")), 0
        while not reward.done():
            ticks += await asyncio.sleep(0.001, result=1)
        return reward.result(), ticks

    reward, ticks = asyncio.run(grade_and_tick())
    assert (reward, ticks > 2) == (0, True)
    assert "No verdict" in caplog.text
    monkeypatch.undo()
    assert grade("math", r"\boxed{\frac{4}{2}}", "2") == 1


def test_remote_reward_is_retried_ten_times(job):
    replies = itertools.chain([Reply(status=500)] * 2, [Reply("0.25")], itertools.repeat(Reply("down", status=500)))
    job.engine.script = lambda prompt, request: next(replies)
    args, sample = Namespace(rm_type="remote_rm", rm_url=f"{job.engine.url}/raw"), Sample(prompt="p", response="r")
    assert asyncio.run(async_rm(args, sample)) == 0.25
    assert job.engine.requests[0] == {"prompt": "p", "response": "r", "label": None}
    with pytest.raises(JobError, match="--rm-url failed 10 times: status 500: down"):
        asyncio.run(async_rm(args, sample))
