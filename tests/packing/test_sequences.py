import statistics

import numpy as np
import pytest

from slimecp.errors import JobError
from slimecp.packing import pack_rollout, to_sequences
from slimecp.sample import Sample


def sample(**fields):
    return Sample(**{"tokens": [5, 6, 7, 8], "response_length": 3, "reward": 0, "index": 7} | fields)


def rewards(config, raw, groups):
    samples = [sample(reward=reward, group_index=group) for reward, group in zip(raw, groups, strict=True)]
    return [sequence.reward for sequence in to_sequences(samples, config)]


def standardised(values):
    return [(value - statistics.mean(values)) / (statistics.stdev(values) + 1e-6) for value in values]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", standardised([0, 1, 5])),
        ("--advantage-estimator gspo", standardised([0, 1, 5])),
        ("--advantage-estimator cispo", standardised([0, 1, 5])),
        ("--disable-grpo-std-normalization", [-2, -1, 3]),
        ("--advantage-estimator reinforce_plus_plus_baseline --normalize-advantages", [-2, -1, 3]),
        ("--advantage-estimator reinforce_plus_plus --normalize-advantages", [0, 1, 5]),
        ("--disable-rewards-normalization", [0, 1, 5]),
    ],
)
def test_each_estimator_normalises_as_in_slime(configure, flags, expected):
    assert rewards(configure(f"--n-samples-per-prompt 3 {flags}"), [0, 1, 5], [0, 0, 0]) == pytest.approx(expected)


def test_groups_follow_the_prompt_whatever_their_size_and_order(configure):
    config = configure("--n-samples-per-prompt 2 --disable-grpo-std-normalization")
    assert rewards(config, [0, 10, 1, 20, 5, 9], [3, 4, 3, 4, 3, 5]) == [-2, -5, -1, 5, 3, 0]
    assert rewards(config, [0, 2, 10, 20], [None] * 4) == [-1, 1, -5, 5]


@pytest.mark.parametrize("reward", [0, 0.1, 1 / 3, -1e9 - 0.1])
def test_equal_rewards_give_exactly_zero(configure, reward):
    assert rewards(configure("--n-samples-per-prompt 7"), [reward] * 7, [0] * 7) == [0.0] * 7


def test_a_removed_sample_counts_in_its_group_but_has_no_loss(configure):
    config = configure("--n-samples-per-prompt 2 --disable-grpo-std-normalization --reward-key score")
    removed, kept = to_sequences(
        [
            sample(reward={"score": 1}, remove_sample=True, loss_mask=[1, 1, 1]),
            sample(reward={"score": 0}, metadata={"raw_reward": 9}, status=Sample.Status.TRUNCATED),
        ],
        config,
    )
    assert (removed.loss_mask.tolist(), removed.mask_total, removed.raw_reward) == ([False] * 3, 0, 1)
    assert (kept.loss_mask.tolist(), kept.reward, kept.raw_reward, kept.truncated) == ([True] * 3, -0.5, 9, True)


@pytest.mark.parametrize("kind", [list, tuple, np.array])
@pytest.mark.parametrize("mask", [[1, 0, 1], [True, False, True], [1.0, 0.0, 1.0]])
def test_values_survive_the_conversion(configure, kind, mask):
    given = sample(tokens=kind([248319, 0, 1, 2]), loss_mask=kind(mask), rollout_log_probs=kind([-0.5, 0, -30.25]))
    (sequence,) = to_sequences([given], configure(), rewards=([2], [3]))
    assert (sequence.tokens.tolist(), sequence.tokens.dtype) == ([248319, 0, 1, 2], np.int32)
    assert sequence.loss_mask.tolist() == [True, False, True]
    assert sequence.rollout_log_probs.tolist() == [-0.5, 0, -30.25]
    assert (sequence.raw_reward, sequence.reward, sequence.mask_total) == (2, 3, 2)


def test_a_masked_token_needs_no_finite_log_prob(configure):
    given = sample(loss_mask=[1, 0, 0], rollout_log_probs=[-0.5, float("-inf"), float("nan")])
    (sequence,) = to_sequences([given], configure("--use-tis"))
    assert sequence.rollout_log_probs.tolist() == [-0.5, 0, 0]


def test_siblings_pool_their_masks_and_count_as_one_sample(configure):
    config = configure("--global-batch-size 2 --micro-batch-size 1")
    samples = [sample(rollout_id=0, loss_mask=[1, 0, 0]), sample(rollout_id=0), sample(), sample(rollout_id=1)]
    sequences = to_sequences([*samples, sample(loss_mask=[0, 0, 0])], config)
    assert [sequence.mask_total for sequence in sequences] == [4, 4, 3, 3, 0]
    (steps,) = pack_rollout(sequences, config)
    divisors = [(len(step.micro_batches), step.global_batch_size, step.global_token_count) for step in steps]
    assert divisors == [(3, 2, 7), (2, 2, 4)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reward": None}, "the reward is None"),
        ({"reward": float("nan")}, "the reward is nan"),
        ({"reward": {"score": 1}}, "--reward-key"),
        ({"response_length": 4}, "must hold a prompt"),
        ({"tokens": [1, 2, 3, -1]}, "token ids"),
        ({"tokens": [1, 2, 3, 248320]}, "outside the model's vocabulary"),
        ({"loss_mask": [1]}, "loss_mask has 1 entries"),
        ({"loss_mask": [1, 0.5, 1]}, "only 0 and 1"),
        ({"loss_mask": [1, 2, 1]}, "only 0 and 1"),
        ({"rollout_log_probs": [0.0]}, "rollout_log_probs has 1 entries"),
        ({"rollout_log_probs": [0.0, None, 0.0]}, "list of numbers"),
        ({"rollout_log_probs": [0.0, float("-inf"), 0.0]}, "not a finite number"),
        ({}, "--use-tis"),
    ],
)
def test_a_bad_sample_is_named(configure, fields, message):
    with pytest.raises(JobError, match=f"sample 7: .*{message}"):
        to_sequences([sample(**fields)], configure("--use-tis"))
