"""An episode counts once, however many samples it became."""

import statistics
from types import SimpleNamespace

import pytest

from harness.scripted_engine import Reply
from slimecp.errors import JobError
from slimecp.tracking.progress import Progress

# Of every three episodes, the first is right, and the others are wrong and fork into four and seven samples.
FORKING = """
    async def generate(args, sample, params):
        member = sample.index % 3
        status = Sample.Status.TRUNCATED if member == 2 else Sample.Status.COMPLETED
        reward = {"score": float(member == 0), "kind": member}
        statuses = [status] + [Sample.Status.COMPLETED] * 3 * member
        return [Sample(tokens=[1, 2, 3], response_length=2, reward=reward, status=each) for each in statuses]
"""
FORKING_FLAGS = (
    "--custom-generate-function-path plugin.generate --n-samples-per-prompt 3 --reward-key score --log-passrate"
)
TWO_TURNS = """
    import contextlib
    calls.append(1)
    from slime.rollout.sglang_rollout import generate as built_in, get_model_url
    from slime.utils.http_utils import post

    async def generate(args, sample, params):
        await built_in(args, sample, params)
        for _ in range(calls[0]):  # tries
            with contextlib.suppress(Exception):
                request = {"input_ids": sample.tokens, "sampling_params": params}
                reply = await post(get_model_url(args, "policy"), request, max_retries=1)
                if reply["meta_info"]["finish_reason"]["type"] != "abort":
                    break
        sample.reward = 0
        return sample
"""
TWO_TURNS_FLAGS = "--custom-generate-function-path plugin.generate --n-samples-per-prompt 1"
FAULTS = [Reply("x", status=503), Reply("x", finish="abort")]


def standardised(values):
    return [(value - statistics.mean(values)) / (statistics.stdev(values) + 1e-6) for value in values]


@pytest.mark.parametrize("mode", ["", "--fully-async"])
def test_in_the_baseline_the_filter_and_the_logs(job, mode):
    job.write_plugin(FORKING)
    keep = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
    rollouts = job.open(f"{FORKING_FLAGS} {mode} --dynamic-sampling-filter-path {keep} --log-reward-category kind")
    rollout = rollouts.generate(0)
    sequences = rollouts.to_sequences(rollout.samples)
    right, wrong, _ = standardised([1, 0, 0])
    assert [each.reward for each in sequences] == pytest.approx([right, *[wrong] * 11] * 2)

    logged = {}
    progress = Progress(rollouts.config, SimpleNamespace(log=logged.update), asynchronous=False)
    progress.generated(rollout.samples, sequences, rollout.metrics)
    thirds = "raw_reward raw_reward_unfiltered reward/score truncated truncated_ratio error_cat/2"
    expected = {f"rollout/{name}": 1 / 3 for name in thirds.split()}
    expected |= {"rollout/rewards": 0, "passrate/pass@1": 1 / 3, "passrate/pass@2": 2 / 3}
    expected |= {"rollout/samples_per_episode": 4}
    assert {name: logged[name] for name in expected} == pytest.approx(expected)


def test_in_an_evaluation(job):
    job.write_plugin(FORKING)
    flags = "--eval-interval 1 --eval-prompt-data set prompts.jsonl@[:2] --n-samples-per-eval-prompt 3"
    metrics = job.open(f"{FORKING_FLAGS} {flags}").evaluate(0)
    names = "eval/set", "eval/set-truncated_ratio", "eval/set-pass@1", "eval/set-pass@2"
    assert [metrics[name] for name in names] == pytest.approx([1 / 3, 1 / 3, 1 / 3, 2 / 3])


def test_siblings_that_differ_share_their_episodes_weight(job):
    job.write_plugin("""
        async def generate(args, sample, params):
            rewards = [0, 1, 0, 1] if sample.index else [0.5]
            return [Sample(tokens=[1, 2], response_length=1, reward=reward) for reward in rewards]
    """)
    rollouts = job.open("--custom-generate-function-path plugin.generate --rollout-batch-size 1")
    advantages = [each.reward for each in rollouts.to_sequences(rollouts.generate(0).samples)]
    assert advantages == pytest.approx([0, -1, 1, -1, 1], abs=1e-5)  # though the two episodes have one mean


def test_new_samples_keep_their_row(job):
    job.write_rows("prompts.jsonl", [{"input": "q", "label": "7", "metadata": {"rm_type": "f1", "note": "row"}}])
    job.write_plugin("""
        async def generate(args, sample, params):
            return [Sample(tokens=[1, 2], response_length=1, response="7", metadata={"note": n}) for n in range(2)]
    """)
    samples = job.open("--custom-generate-function-path plugin.generate").generate(0).samples[:2]
    assert [(each.prompt, each.reward, each.metadata) for each in samples] == [
        ("q", 1, {"rm_type": "f1", "note": note}) for note in range(2)
    ]


def test_turns_and_the_trained_share_of_a_generator_that_throws_a_turn_away(job):
    job.write_plugin(TWO_TURNS)
    job.engine.script = lambda prompt, request: Reply("bcd" if prompt.endswith("a") else "a")
    metrics = job.open(TWO_TURNS_FLAGS).generate(0).metrics
    assert (metrics["rollout/turns_per_episode"], metrics["rollout/trained_token_share"]) == (2, 0.25)


@pytest.mark.parametrize("fault", FAULTS)
def test_one_that_the_engines_cut_short_is_neither_trained_on_nor_evaluated(job, fault):
    job.write_plugin(TWO_TURNS)
    job.engine.script = lambda prompt, request: fault if prompt == "q0a" else Reply("a")
    rollouts = job.open(f"{TWO_TURNS_FLAGS} --eval-interval 1 --eval-prompt-data set prompts.jsonl@[:1]")
    rollout = rollouts.generate(0)
    assert "q0" not in [each.prompt for each in rollout.samples] and rollout.metrics["rollout/aborted_groups"] == 1
    with pytest.raises(JobError, match="all failed or were aborted"):
        rollouts.evaluate(0)


@pytest.mark.parametrize(("fault", "tries"), [(FAULTS[0], 2), (FAULTS[1], 2), (Reply("too long", status=400), 1)])
def test_a_request_that_was_repeated_or_was_itself_at_fault_costs_no_episode(job, fault, tries):
    job.write_plugin(TWO_TURNS)
    faults = [fault]
    job.engine.script = lambda prompt, request: faults.pop() if prompt == "q0a" and faults else Reply("a")
    rollouts = job.open(TWO_TURNS_FLAGS)
    job.calls[0] = tries
    assert [each.prompt for each in rollouts.generate(0).samples] == ["q0", "q1"]


def test_one_that_a_rollout_function_returns_although_it_was_cut_short_leaves_the_loss(job):
    job.write_plugin(
        TWO_TURNS
        + """
    from slime.rollout.sglang_rollout import GenerateState, generate_and_rm_group
    from slime.utils.async_utils import run
    def rollout(args, rollout_id, source, evaluation=False):
        params = GenerateState(args).sampling_params
        return [run(generate_and_rm_group(args, group, params)) for group in source.get_samples(2)]
    """
    )
    job.engine.script = lambda prompt, request: FAULTS[0] if prompt == "q0a" else Reply("a")
    rollouts = job.open(f"{TWO_TURNS_FLAGS} --rollout-function-path plugin.rollout")
    rollout = rollouts.generate(0)
    assert [each.mask_total for each in rollouts.to_sequences(rollout.samples)] == [0, 1]
    assert rollout.metrics["rollout/aborted_groups"] == 1


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ("[[s(0, 0), s(2, 0)], [s(10, 0), s(20, 0)]]", [-1, 1, -5, 5]),
        ("[[s(0, 0), s(2, 1)], [s(10, 0), s(20, 1)]]", [-1, 1, -5, 5]),
        ("[[s(0), s(1), s(5)], [s(10), s(20)]]", [-2, -1, 3, -5, 5]),
        ("[[[s(0), s(0), s(0)], s(2)], [s(10), s(20)]]", [-1, -1, -1, 1, -5, 5]),
        ("[[[s(0, 0), s(2, 0)], [s(10, 0), s(20, 0)]]]", [-1, 1, -5, 5]),
        # These lists are no groups.
        ("[[s(0, 0)], [s(10, 1)], [s(2, 0)], [s(20, 1)]]", [-1, -5, 1, 5]),
        ("[[s(0, 0), s(2, 0), s(10, 1)], [s(20, 1)]]", [-1, 1, -5, 5]),
        ("[[s(0), s(2), s(10), s(20)]]", [-1, 1, -5, 5]),
    ],
)
def test_rewards_are_normalised_within_the_groups_that_were_returned_and_replayed(job, returned, expected):
    job.write_plugin(f"""
        def s(reward, group=None): return Sample(group, tokens=[1, 2], response_length=1, reward=reward)
        def rollout(args, rollout_id, source, evaluation=False): return {returned}
    """)
    for flags in ("--rollout-function-path plugin.rollout --save", "--load"):
        rollouts = job.open(f"--disable-grpo-std-normalization {flags}-debug-rollout-data dump.pt")
        assert [each.reward for each in rollouts.to_sequences(rollouts.generate(0).samples)] == expected


def test_a_conversion_hooks_mask_sums_are_used(job):
    job.write_plugin("""
        def convert(args, samples):
            columns = {"tokens": [[1, 2]] * 2, "response_lengths": [1, 1], "rewards": [0, 1]}
            return columns | {"rollout_mask_sums": calls.pop()}
    """)
    rollouts = job.open("--custom-convert-samples-to-train-data-path plugin.convert")
    job.calls.extend([[5], [5, 2.5]])
    assert [each.mask_total for each in rollouts.to_sequences([])] == [5, 2.5]
    with pytest.raises(JobError, match="one count for each sample"):
        rollouts.to_sequences([])
