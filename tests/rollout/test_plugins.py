"""The plugins in rollout/, run with the flags that their docstrings give."""

import itertools
import json
from pathlib import Path

import pytest

from harness.scripted_engine import Reply
from rollout.calculator import calculate

FOLDER = Path(__file__).parents[2] / "rollout"
TOOL_USE = (
    f"--apply-chat-template --custom-config-path {FOLDER}/tool_use.yaml --rollout-max-response-len 2000 "
    "--custom-generate-function-path rollout.tool_use.generate"
)
JSON_CALL = f"<tool_call>{json.dumps({'name': 'calculator', 'arguments': {'expression': '3 - 2'}})}</tool_call>"
XML_CALL = "<tool_call>\n<function=calculator>\n<parameter=expression>\n3 - 2\n</parameter>\n</function>\n</tool_call>"
RESULT = "\n<|im_start|>user\n<tool_response>\n1\n</tool_response><|im_end|>\n<|im_start|>assistant\n"


def test_gsm8k_ranks_wrong_answers_by_closeness_and_finishing(job):
    job.write_rows("prompts.jsonl", [{"input": "q", "label": "2 * 600 = 1200\n#### 1,200"}])
    replies = [
        Reply("$1,200.00."),
        Reply("5-1100"),
        Reply("1100", "length"),
        Reply("3", "length"),
        Reply("?", "length"),
    ]
    script = iter(replies)
    job.engine.script = lambda prompt, request: next(script)
    rollouts = job.open(
        f"--custom-rm-path rollout.gsm8k.reward --custom-config-path {FOLDER}/gsm8k.yaml --reward-key score "
        "--rollout-batch-size 1 --n-samples-per-prompt 5"
    )
    rewards = {sample.response: sample.reward for sample in rollouts.generate(0).samples}
    scores = [rewards[reply.text]["score"] for reply in replies]
    assert scores == pytest.approx([1, 0.1 + 0.3 * 22 / 23, 0.3 * 22 / 23, 0.3 * 6 / 1203, 0])
    assert [rewards[reply.text]["correct"] for reply in replies] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("call", [JSON_CALL, XML_CALL])
def test_tool_output_is_in_the_response_but_not_trained_on(job, call):
    job.engine.script = lambda prompt, request: Reply(r"\boxed{1}" if prompt.endswith(RESULT) else call)
    result = job.open(f"{TOOL_USE} --log-multi-turn").generate(0)
    sample = result.samples[0]
    assert job.tokenizer.decode(sample.tokens) == sample.prompt + call + RESULT + r"\boxed{1}"
    trained = itertools.compress(sample.tokens[-sample.response_length :], sample.loss_mask)
    assert job.tokenizer.decode(list(trained)) == call + r"\boxed{1}"
    assert sample.rollout_log_probs == [-0.5 * mask for mask in sample.loss_mask]
    assert (sample.reward, sample.status.value) == (1, "completed")
    assert result.metrics["multi_turn/multi_turn_metric/round_number_mean"] == 2


def test_tool_use_stops_at_the_turn_and_token_limits(job):
    job.engine.script = lambda prompt, request: Reply("<tool_call>{</tool_call>")
    sample = job.open(TOOL_USE).generate(0).samples[0]
    assert (sample.metadata["round_number"], sample.response.count("Error: a call needs")) == (8, 7)
    sample = job.open(f"{TOOL_USE} --rollout-max-context-len 200").generate(0).samples[0]
    assert (len(sample.tokens) <= 200, sample.status.value) == (True, "truncated")


def test_a_call_cut_by_an_abort_is_completed_in_the_next_rollout(job):
    job.engine.script = lambda prompt, request: (
        Reply(JSON_CALL[:20], hang=True) if "q0" in prompt else Reply(delay=0.05)
    )
    rollouts = job.open(f"{TOOL_USE} --partial-rollout --rollout-batch-size 1 --over-sampling-batch-size 2")
    rollouts.generate(0)
    job.engine.script = lambda prompt, request: Reply(
        "done" if RESULT in prompt else JSON_CALL[20:], hang="q0" not in prompt
    )
    assert rollouts.generate(1).samples[0].response == JSON_CALL + RESULT + "done"


def test_group_reward_and_filter(job):
    useful = iter([r"\boxed{1}", r"hmm, so \boxed{1}", r"\boxed{2}"])
    replies = {
        "q0": lambda: Reply("x", "length"),
        "q1": lambda: Reply("x"),
        "q2": lambda: Reply(next(useful), delay=0.2),
    }
    job.engine.script = lambda prompt, request: replies[prompt]()
    rollouts = job.open(
        f"--custom-config-path {FOLDER}/tool_use.yaml --group-rm --custom-rm-path rollout.group_reward.reward "
        "--dynamic-sampling-filter-path rollout.filters.informative "
        "--rollout-batch-size 1 --over-sampling-batch-size 3 --n-samples-per-prompt 3"
    )
    result = rollouts.generate(0)
    rewards = {sample.response: sample.reward for sample in result.samples}
    assert rewards == {r"\boxed{1}": 1, r"hmm, so \boxed{1}": 0.8, r"\boxed{2}": 0}
    assert [result.metrics[f"rollout/dynamic_filter/drop_{reason}"] for reason in ("truncated", "flat_reward")] == [
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (" -(2 + 3) * 4 ", "-20"),
        ("0.1 + 0.2", "0.3"),
        ("1 / 0", "Error: division"),
        ("9 ** 9 ** 9", "Error: use only"),
        ("len('a')", "Error: use only"),
        ("1 +", "Error: use only"),
        ("1+" * 200 + "1", "Error: the expression is longer"),
    ],
)
def test_calculator(expression, expected):
    result = calculate(expression)
    assert result.startswith(expected) if expected.startswith("Error") else result == expected
