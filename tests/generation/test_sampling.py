"""The built-in rollout: what it sends, what it keeps, and what happens to the surplus."""

import itertools

import pytest

from harness.scripted_engine import Reply
from slimecp.errors import JobError
from slimecp.generation.groups import oversampling
from slimecp.sample import Sample

RIGHT, WRONG = r"\boxed{1}", r"\boxed{2}"
NONZERO_STD = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"


def prompts_of(samples):
    return [sample.prompt for sample in samples]


def test_a_rollout_is_generated_scored_and_converted(job):
    answers = itertools.cycle([RIGHT, WRONG])
    job.engine.script = lambda prompt, request: Reply(next(answers))
    rollouts = job.open("--rollout-temperature 0.7 --rollout-top-k 5 --rollout-stop END --log-passrate")
    result = rollouts.generate(0)

    assert prompts_of(result.samples) == ["q0", "q0", "q1", "q1"]
    assert [(sample.group_index, sample.index) for sample in result.samples] == [(0, 0), (0, 1), (1, 2), (1, 3)]
    for sample in result.samples:
        assert job.tokenizer.decode(sample.tokens) == sample.prompt + sample.response
        assert sample.rollout_log_probs == [-0.5] * sample.response_length
        assert sample.reward == int(sample.response == RIGHT)
        assert (sample.status, sample.weight_versions) == (Sample.Status.COMPLETED, ["1"])
    assert job.engine.requests[0]["sampling_params"] == {
        "temperature": 0.7,
        "top_p": 1.0,
        "top_k": 5,
        "max_new_tokens": 32,
        "stop": ["END"],
        "stop_token_ids": None,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
    }
    assert job.engine.aborts == 0
    assert result.metrics["rollout/response_len/mean"] == result.samples[0].response_length
    assert result.metrics["passrate/pass@1"] == 0.5
    assert result.metrics["perf/rollout_time"] > 0
    sequences = rollouts.to_sequences(result.samples)
    assert [sequence.raw_reward for sequence in sequences] == [sample.reward for sample in result.samples]


def test_the_context_limit_shortens_the_response(job):
    job.engine.script = lambda prompt, request: Reply("x" * 100)
    result = job.open("--rollout-max-context-len 10").generate(0)
    assert {len(sample.tokens) for sample in result.samples} == {10}
    assert result.metrics["rollout/truncated_ratio"] == 1


def test_concurrency_is_limited_per_engine(job):
    job.engine.engine_count = 2
    job.engine.script = lambda prompt, request: Reply(RIGHT, delay=0.05)
    job.open("--rollout-batch-size 8 --sglang-server-concurrency 2").generate(0)
    assert job.engine.most_running == 4


def test_deterministic_inference_and_session_routing(job):
    job.open("--sglang-enable-deterministic-inference --router-policy consistent_hashing --rollout-seed 7").generate(0)
    assert sorted(request["sampling_params"]["sampling_seed"] for request in job.engine.requests) == [7, 7, 8, 8]
    assert len({headers["X-SMG-Routing-Key"] for headers in job.engine.headers}) == 4


def test_dropped_groups_are_replaced_and_the_surplus_is_aborted(job):
    answers = {prompt: itertools.cycle([RIGHT, WRONG]) for prompt in ("q2", "q4")}

    def script(prompt, request):
        if prompt in answers:
            return Reply(next(answers[prompt]))
        return Reply({"q0": WRONG, "q1": RIGHT}.get(prompt, ""), hang=prompt not in ("q0", "q1"))

    job.engine.script = script
    result = job.open(f"--over-sampling-batch-size 3 --dynamic-sampling-filter-path {NONZERO_STD}").generate(0)
    assert prompts_of(result.samples) == ["q2", "q2", "q4", "q4"]
    assert result.metrics["rollout/dynamic_filter/drop_zero_std_0"] == 1
    assert result.metrics["rollout/dynamic_filter/drop_zero_std_1"] == 1
    assert job.engine.aborts >= 1
    assert job.engine.running == 0


def test_metrics_show_the_reward_before_the_filter_its_parts_and_the_time_in_tools(job):
    job.write_plugin("""
        async def reward(args, sample):
            sample.non_generation_time = sample.index
            return {"score": sample.group_index, "parts": {"tidy": sample.index == 2}, "verdict": "text"}
        def keep(args, group): return group[0].group_index > 0
    """)
    flags = "--custom-rm-path plugin.reward --reward-key score --dynamic-sampling-filter-path plugin.keep"
    metrics = job.open(f"{flags} --rollout-batch-size 1").generate(0).metrics
    assert metrics["rollout/raw_reward_unfiltered"] == 0.5
    parts = {name: value for name, value in metrics.items() if name.startswith("rollout/reward/")}
    assert parts == {"rollout/reward/score": 1, "rollout/reward/parts/tidy": 0.5}
    assert [metrics[f"perf/non_generation_time/{name}"] for name in ("min", "median", "mean", "max")] == [
        2,
        2.5,
        2.5,
        3,
    ]


def test_the_fallback_filter_fills_the_batch_without_a_second_round(job):
    rollouts = job.open(f"--over-sampling-batch-size 5 --dynamic-sampling-filter-path {NONZERO_STD}_with_fallback")
    result = rollouts.generate(0)
    assert len(job.engine.requests) == 10
    assert result.metrics["rollout/dynamic_filter/drop_zero_std_0"] == 3
    assert result.metrics["rollout/zero_std/count_0"] == 2
    assert [sequence.reward for sequence in rollouts.to_sequences(result.samples)] == [0.0] * 4


@pytest.mark.parametrize("reward", ["0", "0.1"])
def test_a_filter_that_rejects_everything_ends_with_counts(job, reward):
    job.write_plugin(f"async def reward(args, sample): return {reward}")
    flags = f"--custom-rm-path plugin.reward --dynamic-sampling-filter-path {NONZERO_STD} --max-sampling-rounds 3"
    # Three rounds are 6 groups. At 5 drops one group may be running, and a refill adds 2.
    with pytest.raises(JobError, match=rf"--max-sampling-rounds.*zero_std_{reward}: [678]"):
        job.open(flags).generate(0)
    assert len(job.engine.requests) <= 16
    assert job.engine.running == 0


def test_a_strict_filter_may_take_many_rounds_while_it_makes_progress(job):
    job.write_plugin("def keep(args, group): return group[0].group_index % 4 == 3")
    flags = "--rollout-batch-size 3 --dynamic-sampling-filter-path plugin.keep --max-sampling-rounds 3"
    result = job.open(flags).generate(0)
    assert [sample.group_index for sample in result.samples[::2]] == [3, 7, 11]


def test_a_generator_that_ignores_the_abort_is_cancelled(job, monkeypatch):
    monkeypatch.setattr(oversampling, "ABORT_GRACE_SECONDS", 0.05)
    job.write_plugin("""
        from slime.rollout.sglang_rollout import generate as built_in
        async def generate(args, sample, params):
            try:
                await asyncio.sleep(1000 if sample.prompt == "q1" else 0)
            except asyncio.CancelledError:
                calls.append("cancelled")
                raise
            return await built_in(args, sample, params)
    """)
    result = job.open("--custom-generate-function-path plugin.generate --over-sampling-batch-size 3").generate(0)
    assert prompts_of(result.samples) == ["q0", "q0", "q2", "q2"]
    assert job.calls == ["cancelled"] * 2


def start_partial_rollout(job, flags=""):
    """Leaves q0 in the buffer, with one sample finished and the other stopped after `abc`."""
    first_calls = iter([Reply(RIGHT), Reply("abc", hang=True)])
    job.engine.script = lambda prompt, request: next(first_calls) if prompt == "q0" else Reply(WRONG, delay=0.05)
    rollouts = job.open(f"--partial-rollout --rollout-batch-size 1 --over-sampling-batch-size 2 {flags}")
    assert prompts_of(rollouts.generate(0).samples) == ["q1", "q1"]
    job.engine.requests.clear()
    job.engine.script = lambda prompt, request: Reply(RIGHT, hang=prompt != "q0abc")
    return rollouts


@pytest.mark.parametrize("masked", [False, True])
def test_partial_rollout_continues_where_it_stopped(job, masked):
    rollouts = start_partial_rollout(job, "--mask-offpolicy-in-partial-rollout" * masked)
    job.engine.script = lambda prompt, request: Reply(RIGHT, hang=not prompt.startswith("q0"))
    finished, continued = sorted(rollouts.generate(1).samples, key=lambda sample: len(sample.tokens))
    earlier = len(job.tokenizer.encode("abc"))
    assert (finished.response, continued.response) == (RIGHT, "abc" + RIGHT)
    assert (continued.reward, continued.metadata["start_rollout_id"]) == (1, 0)
    assert continued.loss_mask == [int(not masked)] * earlier + [1] * (continued.response_length - earlier)
    budgets = {job.tokenizer.decode(each["input_ids"]): each["sampling_params"] for each in job.engine.requests}
    assert budgets["q0abc"]["max_new_tokens"] == 32 - earlier
    # Masked, the sample that had finished would have nothing to train on, so it is generated again.
    assert ("q0" in budgets, finished.effective_response_length) == (masked, finished.response_length)


def test_a_continued_sample_that_gains_no_token_starts_over_when_earlier_ones_are_masked(job):
    rollouts = start_partial_rollout(job, "--mask-offpolicy-in-partial-rollout")
    job.engine.script = lambda prompt, request: Reply(RIGHT * (prompt == "q0"), hang=not prompt.startswith("q0"))
    assert [(each.response, all(each.loss_mask)) for each in rollouts.generate(1).samples] == [(RIGHT, True)] * 2


def test_the_buffer_is_saved_as_it_was_before_the_next_rollout_ran(job):
    rollouts = start_partial_rollout(job, "--save run")
    uninterrupted = rollouts.generate(1).samples
    rollouts.save(0)

    resumed = job.open("--partial-rollout --rollout-batch-size 1 --over-sampling-batch-size 2 --load run")
    resumed.load(0)
    assert resumed.generate(1).samples == uninterrupted


def test_siblings_stay_together_and_are_scored_in_one_call(job):
    job.write_plugin("""
        async def generate(args, sample, params):
            return [
                Sample(tokens=[1, 2, 3], response_length=length, reward=9 if length == 1 else None)
                for length in (1, 2, 2)
            ]
        async def reward(args, samples):
            calls.append(len(samples))
            return [float(sample.index) for sample in samples]
        def keep(args, group):
            return all(isinstance(siblings, list) for siblings in group)
    """)
    flags = (
        "--custom-generate-function-path plugin.generate --custom-rm-path plugin.reward "
        "--dynamic-sampling-filter-path plugin.keep"
    )
    rollouts = job.open(flags)
    samples = rollouts.generate(0).samples
    assert job.calls == [2] * 4
    assert [sample.reward for sample in samples[:6]] == [9, 0, 0, 9, 1, 1]
    assert [(sample.group_index, sample.rollout_id) for sample in samples[::3]] == [(0, 0), (0, 1), (1, 2), (1, 3)]
    assert {sequence.mask_total for sequence in rollouts.to_sequences(samples)} == {5}

    job.calls.clear()
    assert [sample.reward for sample in job.open(flags, "--group-rm").generate(0).samples[:6]] == [0, 0, 0, 1, 1, 1]
    assert job.calls == [6, 6]


def test_aborted_siblings_start_over_in_the_next_rollout(job):
    job.write_plugin("""
        from slime.rollout.sglang_rollout import generate as built_in
        async def generate(args, sample, params):
            return [await built_in(args, sample, params)]
    """)
    job.engine.script = lambda prompt, request: Reply("abc", hang=prompt == "q0", delay=0.05)
    flags = "--partial-rollout --rollout-batch-size 1 --over-sampling-batch-size 2"
    rollouts = job.open(f"{flags} --custom-generate-function-path plugin.generate")
    rollouts.generate(0)
    job.engine.script = lambda prompt, request: Reply(RIGHT, hang=prompt != "q0")
    assert [(each.prompt, each.response, each.reward) for each in rollouts.generate(1).samples] == [
        ("q0", RIGHT, 1)
    ] * 2
