import itertools

import pytest

from harness.scripted_engine import Reply
from slimecp.errors import UsageError
from slimecp.tracking.report.runs import read_runs

EVAL_CONFIG = """
eval:
  defaults: {temperature: 0.2}
  datasets:
    words: {path: words.jsonl, rm_type: f1, input_key: q, min_new_tokens: 2, max_response_len: 64}
    own:
      path: prompts.jsonl@[:1]
      custom_generate_function_path: plugin.generate
      custom_rm_path: plugin.reward
      metadata_overrides: {bonus: 0.25}
"""


def test_scores_and_pass_rates_leave_the_training_order_alone(job):
    answers = {"q0": itertools.repeat(1), "q1": itertools.cycle([1, 2, 2, 2])}
    job.engine.script = lambda prompt, request: Reply(rf"\boxed{{{next(answers[prompt])}}}")
    rollouts = job.open(
        "--eval-interval 1 --eval-prompt-data held_out prompts.jsonl@[:2] --n-samples-per-eval-prompt 4 "
        "--eval-temperature 0 --log-passrate"
    )
    metrics = rollouts.evaluate(0)
    assert metrics["eval/held_out"] == metrics["eval/held_out-pass@1"] == 5 / 8
    assert (metrics["eval/held_out-pass@2"], metrics["eval/held_out-pass@4"]) == (0.75, 1)
    assert (metrics["eval/held_out-truncated_ratio"], metrics["eval/held_out/zero_std/count_1"]) == (0, 1)
    assert {request["sampling_params"]["temperature"] for request in job.engine.requests} == {0}
    assert rollouts.generate(0).samples[0].index == 0


def test_each_set_of_an_eval_config_has_its_own_settings(job):
    (job.folder / "eval.yaml").write_text(EVAL_CONFIG)
    job.write_rows("words.jsonl", [{"q": "city?", "label": "New York"}])
    job.write_plugin("""
        async def generate(args, sample, params, evaluation):
            calls.append((evaluation, params["temperature"]))
            return sample
        async def reward(args, sample):
            return sample.metadata["bonus"]
    """)
    job.engine.script = lambda prompt, request: Reply("york")
    metrics = job.open("--eval-interval 1 --eval-config eval.yaml").evaluate(0)
    assert (metrics["eval/words"], metrics["eval/own"]) == (pytest.approx(2 / 3), 0.25)
    assert job.calls == [(True, 0.2)]
    (request,) = job.engine.requests
    assert (request["sampling_params"]["min_new_tokens"], request["sampling_params"]["max_new_tokens"]) == (2, 64)


def test_a_group_reward_scores_each_evaluation_prompts_samples_together(job):
    job.write_plugin("""
        async def reward(args, samples, **kwargs):
            calls.append([sample.prompt for sample in samples])
            return [{"score": 0, "right": position} for position in range(len(samples))]
    """)
    rollouts = job.open(
        "--group-rm --custom-rm-path plugin.reward --reward-key score --eval-reward-key right "
        "--eval-interval 1 --eval-prompt-data set prompts.jsonl@[:2] --n-samples-per-eval-prompt 3"
    )
    assert rollouts.evaluate(0)["eval/set"] == 1
    assert sorted(job.calls) == [["q0"] * 3, ["q1"] * 3]


def test_failed_groups_within_the_allowed_share_are_left_out(job):
    job.write_plugin("async def reward(args, sample): return 1 / (sample.prompt != 'q3')")
    flags = "--custom-rm-path plugin.reward --eval-interval 1 --eval-prompt-data set prompts.jsonl"
    metrics = job.open(f"{flags} --max-failed-group-share 0.1").evaluate(0)
    assert (metrics["eval/set"], metrics["eval/set/failed_groups"]) == (1, 1)


def test_a_bad_evaluation_file_is_found_at_start(job):
    job.write_rows("other.jsonl", [{"problem": "q"}])
    with pytest.raises(UsageError, match=r"evaluation set 'aime': .*other.jsonl, row 1: .*'input'.*'problem'"):
        job.open("--eval-interval 1 --eval-prompt-data other.jsonl")


def test_evaluation_samples_are_kept_for_the_report(job):
    (job.folder / "metrics.jsonl").write_text('{"eval/step": 0, "eval/held_out": 1}')
    job.open("--eval-interval 1 --eval-prompt-data held_out prompts.jsonl --metrics-file metrics.jsonl").evaluate(0)
    (samples,) = read_runs([job.folder])[0].eval_samples["held_out"].values()
    assert [sample["response"] for sample in samples] == ["ok"] * 4
