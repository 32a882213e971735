"""Pins how each rollout-side hook is called, and what becomes of its result."""

import pytest

from harness.scripted_engine import Reply
from slimecp.errors import JobError, UsageError


def test_generator_gets_mutable_args_and_its_own_parameters(job):
    (job.folder / "custom.yaml").write_text("max_turns: 3\n")
    job.write_plugin("""
        from slime.rollout.sglang_rollout import GenerateState
        from slime.utils.http_utils import post
        async def generate(args, sample, sampling_params, **kwargs):
            state = GenerateState(args)
            args.seen = getattr(args, "seen", 0) + 1
            calls.append((args.seen, args.max_turns, sampling_params.pop("top_k"), kwargs, state.processor))
            sample.tokens = state.tokenizer.encode(sample.prompt)
            url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
            reply = await post(url, {"input_ids": sample.tokens, "sampling_params": sampling_params})
            new = [entry[1] for entry in reply["meta_info"]["output_token_logprobs"]]
            sample.tokens, sample.response_length = sample.tokens + new, len(new)
            sample.update_from_meta_info(args, reply["meta_info"])
            sample.reward = 0.5
            return sample
    """)
    rollouts = job.open("--custom-generate-function-path plugin.generate --custom-config-path custom.yaml")
    samples = rollouts.generate(0).samples
    assert job.calls == [(seen, 3, -1, {}, None) for seen in (1, 2, 3, 4)]
    assert {(sample.reward, sample.status.value) for sample in samples} == {(0.5, "completed")}
    assert {sequence.rollout_log_probs for sequence in rollouts.to_sequences(samples)} == {None}


def test_sample_hooks_run_in_order_before_the_reward(job):
    job.write_plugin("""
        def first(args, sample, *, rollout_id):
            sample.metadata["trail"] = [rollout_id]
        async def second(args, sample, **kwargs):
            sample.metadata["trail"].append(kwargs)
            return sample
        async def reward(args, sample, **kwargs):
            return {"score": len(sample.metadata["trail"]), "kind": sample.prompt}
    """)
    hooks = "--rollout-sample-hook-path plugin.first --rollout-sample-hook-path plugin.second"
    result = job.open(f"{hooks} --custom-rm-path plugin.reward --reward-key score --log-reward-category kind").generate(
        7
    )
    assert result.samples[0].metadata["trail"] == [7, {"rollout_id": 7, "evaluation": False}]
    assert result.samples[0].reward["score"] == 2
    assert result.metrics["rollout/error_cat/q1"] == 0.5


def test_sample_filter_sees_kept_groups_and_the_last_hook_sees_all(job):
    job.write_plugin("""
        from slime.rollout.filter_hub.base_types import DynamicFilterOutput
        def keep(args, group, **kwargs):
            return DynamicFilterOutput(keep=group[0].prompt != "q0", reason="first")
        def mark(args, groups):
            calls.append(len(groups))
            groups[0][1].remove_sample = True
        def process(args, groups, get_samples):
            calls.append((len(groups), groups[0][0].prompt, get_samples(1)[0][0].prompt))
    """)
    rollouts = job.open(
        "--dynamic-sampling-filter-path plugin.keep --rollout-sample-filter-path plugin.mark "
        "--rollout-all-samples-process-path plugin.process"
    )
    job.engine.script = lambda prompt, request: Reply("a", delay=0.05 * (prompt != "q0"))
    result = rollouts.generate(0)
    assert job.calls == [2, (3, "q0", "q4")]
    assert result.metrics["rollout/dynamic_filter/drop_first"] == 1
    assert [each.loss_mask.any() for each in rollouts.to_sequences(result.samples)] == [True, False, True, True]


def test_buffer_filter_chooses_from_the_buffer(job):
    job.write_plugin("""
        def newest(args, rollout_id, buffer, num_samples):
            calls.append((rollout_id, len(buffer), num_samples))
            return [buffer.pop()]
        def rollout(args, rollout_id, data_source, evaluation=False):
            data_source.add_samples(data_source.get_samples(3))
            groups = data_source.get_samples(2)
            calls.append(data_source.get_buffer_length())
            return groups
    """)
    samples = job.open("--buffer-filter-path plugin.newest --rollout-function-path plugin.rollout").generate(0).samples
    assert job.calls == [(None, 3, 2), 2]
    assert [sample.prompt for sample in samples[::2]] == ["q2", "q3"]


def test_a_rollout_function_can_be_built_from_slimes_parts(job):
    job.write_plugin("""
        from slime.rollout.base_types import RolloutFnEvalOutput, RolloutFnTrainOutput
        from slime.rollout.sglang_rollout import GenerateState, generate_and_rm, generate_and_rm_group
        from slime.utils.async_utils import run
        def rollout(args, rollout_id, data_source, evaluation=False):
            if evaluation:
                return RolloutFnEvalOutput({"mine": {"rewards": [0, 1, 1, 1]}}, {"eval/extra": 2})
            params = GenerateState(args).sampling_params
            first, second = data_source.get_samples(2)
            group = run(generate_and_rm_group(args, first, params))
            single = asyncio.run(generate_and_rm(args, second[0], params))
            return RolloutFnTrainOutput([group, [[single]]], {"mine/id": rollout_id})
    """)
    job.engine.script = lambda prompt, request: Reply(r"\boxed{1}")
    rollouts = job.open("--rollout-function-path plugin.rollout")
    result = rollouts.generate(3)
    assert [sample.reward for sample in result.samples] == [1, 1, 1]
    assert result.metrics["mine/id"] == 3
    assert rollouts.evaluate(3) == {"eval/mine": 0.75, "eval/extra": 2}


@pytest.mark.parametrize(
    ("body", "message"), [("return None", "must return samples"), ("raise OSError('disk')", "failed: OSError: disk")]
)
def test_a_bad_rollout_function_is_named(job, body, message):
    job.write_plugin(f"def rollout(args, rollout_id, data_source, evaluation=False): {body}")
    with pytest.raises(JobError, match=f"--rollout-function-path plugin.rollout {message}"):
        job.open("--rollout-function-path plugin.rollout --debug-train-only").generate(0)


def test_reward_post_process_replaces_normalisation_and_frees_the_reward_format(job):
    job.write_plugin("""
        async def reward(args, sample):
            return {"teacher": [sample.index]}
        def post_process(args, samples):
            raw = [sample.reward["teacher"][0] for sample in samples]
            return raw, [10 * value if value < 4 else None for value in raw]
    """)
    rollouts = job.open("--custom-rm-path plugin.reward --custom-reward-post-process-path plugin.post_process")
    sequences = rollouts.to_sequences(rollouts.generate(0).samples)
    assert [(each.raw_reward, each.reward) for each in sequences] == [(0, 0), (1, 10), (2, 20), (3, 30)]
    with pytest.raises(JobError, match=r"plugin\.post_process gave sample 4 the reward None"):
        rollouts.to_sequences(rollouts.generate(1).samples)


def test_convert_hook_builds_the_trainers_input(job):
    job.write_plugin("""
        def convert(args, samples):
            return {
                "tokens": [[5, 6, 7]], "response_lengths": [2], "loss_masks": [[0, 1]], "rewards": [0.5],
                "raw_reward": [len(samples)], "truncated": [1], "sample_indices": [9], "rollout_log_probs": [[-1, -2]],
            }
    """)
    rollouts = job.open("--custom-convert-samples-to-train-data-path plugin.convert")
    (sequence,) = rollouts.to_sequences(rollouts.generate(0).samples)
    assert (sequence.tokens.tolist(), sequence.loss_mask.tolist()) == ([5, 6, 7], [False, True])
    assert (sequence.reward, sequence.raw_reward, sequence.truncated, sequence.index) == (0.5, 4, True, 9)
    assert sequence.rollout_log_probs.tolist() == [-1, -2]


def test_log_functions_may_suppress_the_built_in_metrics(job):
    job.write_plugin("""
        def log(rollout_id, args, samples, extra_metrics, rollout_time):
            others = {name: value for name, value in extra_metrics.items() if not name.startswith("rollout/engine/")}
            calls.append((rollout_id, len(samples), others, rollout_time > 0))
            return rollout_id == 1
        def log_eval(rollout_id, args, data, extra_metrics):
            calls.append((rollout_id, data["set"]["rewards"]))
            return True
    """)
    rollouts = job.open(
        "--custom-rollout-log-function-path plugin.log --custom-eval-rollout-log-function-path plugin.log_eval "
        "--eval-interval 1 --eval-prompt-data set prompts.jsonl@[:2]"
    )
    assert "rollout/truncated_ratio" in rollouts.generate(0).metrics
    assert rollouts.generate(1).metrics == rollouts.evaluate(1) == {}
    assert job.calls == [(0, 4, {}, True), (1, 4, {}, True), (1, [0, 0])]


def test_args_hold_the_run_length_that_epochs_give(job):
    job.write_plugin("def log(rollout_id, args, *rest): calls.append((args.num_rollout, args.num_rollout_per_epoch))")
    job.open("--custom-rollout-log-function-path plugin.log", length="--num-epoch 3").generate(0)
    assert job.calls == [(15, 5)]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("", "--custom-rm-path absent.reward", "--custom-rm-path absent.reward cannot be imported: .*'absent'"),
        ("", "--custom-rm-path plugin.absent", "has no attribute 'absent'"),
        ("", "--custom-rm-path plugin", "dotted path"),
        ("", "--custom-rm-path plugin.calls", "is a list, not a function"),
        ("1 / 0", "--custom-rm-path plugin.f", r"ZeroDivisionError.*\n  at .*plugin.py:4"),
        ("def (", "--custom-rm-path plugin.f", r"SyntaxError.*plugin.py, line 4"),
        ("import slime.ray", "--custom-rm-path plugin.f", "docs/library.md"),
        ("async def f(sample): ...", "--custom-generate-function-path plugin.f", r"\(args, sample, sampling_params\)"),
        ("async def f(args, group): ...", "--dynamic-sampling-filter-path plugin.f", "must be a plain function"),
        ("def f(args, rollout_id, data_source): ...", "--rollout-function-path plugin.f", "evaluation"),
        ("def f(args, pg_loss): ...", "--use-tis --custom-tis-function-path plugin.f", "train_log_probs"),
        ("", "--custom-advantage-function-path plugin.absent", "--custom-advantage-function-path"),
        ("class S:\n def __init__(self, args): ...", "--data-source-path plugin.S", "lacks the methods get_samples"),
        ("", "--partial-rollout --data-source-path slime.rollout.data_source.RolloutDataSource", "with a buffer"),
        ("", "--rm-type maths", "--rm-type maths is unknown"),
        ("", "--rm-type ifbench", "ifbench is refused"),
        ("", "--rm-type dapo", "--reward-key score"),
        (
            "from slime.rollout.filter_hub.dynamic_sampling_filters import *",
            "--n-samples-per-prompt 1 --dynamic-sampling-filter-path plugin.check_reward_nonzero_std",
            "would drop every group",
        ),
    ],
)
def test_mistakes_are_found_at_start(job, source, flags, message):
    job.write_plugin(source)
    with pytest.raises(UsageError, match=message):
        job.open(flags)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": [{"role": "user", "content": "hi"}], "label": "1"}, "row 1: .* add --apply-chat-template"),
        ({"input": "q", "label": "1", "metadata": {"rm_type": "code"}}, "row 1: --rm-type code is unknown"),
    ],
)
def test_a_row_that_the_built_in_rollout_cannot_use_is_found_at_start(job, row, message):
    job.write_rows("prompts.jsonl", [row])
    with pytest.raises(UsageError, match=message):
        job.open()
