"""The example that rewards programs, from flags and in the real sandbox."""

import json

import pytest

from harness.sandboxes import bubblewrap
from harness.scripted_engine import Reply

__all__ = ["bubblewrap"]

FLAGS = "--apply-chat-template --label-key tests --custom-rm-path rollout.code_tests.reward"
TESTS = [{"input": "2 3\n", "output": "5\n"}, {"input": "40 2", "output": "42"}]
RIGHT = "print(sum(map(int, input().split())))"


def fenced(program, language="python"):
    return f"```{language}\n{program}\n```"


@pytest.mark.usefixtures("bubblewrap")
def test_only_a_program_that_prints_every_answer_is_rewarded(job):
    expected = {
        f"{fenced('print(0)')}\nNo, rather:\n{fenced(RIGHT)}\nIt prints\n{fenced('5', '')}<|im_end|>": 1,
        f"<think>Add.</think>{fenced(RIGHT, '')}": 1,
        f"<think>\n{fenced(RIGHT)}\n</think>I give up.": 0,
        fenced("print(5)"): 0,
        fenced("import os; os._exit(0)"): 0,
        fenced("print('2 passed\\nOK')"): 0,
        fenced(f"{RIGHT}\nraise SystemExit(1)"): 0,
        fenced(f"{RIGHT}\nb'x' * (200 << 20)"): 0,
    }
    job.write_rows("prompts.jsonl", [{"input": "Add two numbers.", "tests": TESTS}])
    (job.folder / "limits.yaml").write_text("test_seconds: 120\ntest_memory_mib: 100\n")
    script = iter(expected)
    job.engine.script = lambda prompt, request: Reply(next(script))
    sizes = f"--rollout-batch-size 1 --n-samples-per-prompt {len(expected)} --rollout-max-response-len 200"
    samples = job.open(f"{FLAGS} {sizes} --custom-config-path limits.yaml").generate(0).samples
    assert {sample.response: sample.reward for sample in samples} == expected


@pytest.mark.usefixtures("bubblewrap")
def test_a_program_that_never_ends_scores_nothing(job):
    job.write_rows("prompts.jsonl", [{"input": "Add two numbers.", "tests": json.dumps(TESTS)}])
    (job.folder / "limits.yaml").write_text("test_seconds: 0.2\n")
    job.engine.script = lambda prompt, request: Reply(fenced(f"{RIGHT}\nwhile True: pass"))
    rollouts = job.open(
        f"{FLAGS} --rollout-batch-size 1 --rollout-max-response-len 200 --custom-config-path limits.yaml"
    )
    assert [sample.reward for sample in rollouts.generate(0).samples] == [0, 0]


@pytest.mark.parametrize("label", [None, "5", [], [{"input": "1"}], [{"input": "1", "output": " "}]])
def test_a_label_that_tests_nothing_is_refused(job, label):
    job.open()  # which makes `slime` importable
    from rollout.code_tests import tests_of

    with pytest.raises(ValueError, match="--label-key"):
        tests_of(label)
