from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.shapes import qwen35_shapes
from slimecp.batch import TrainSequence
from slimecp.errors import JobError
from slimecp.ops import SequenceLayout
from slimecp.packing import pack_rollout, pack_validation
from slimecp.packing.balance import balanced_order
from slimecp.packing.bins import first_fit, partition_equal_counts
from slimecp.planner.flops import forward_flops
from slimecp.planner.pipeline import run_in_order, simulate_pipeline

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
sizes = st.lists(st.integers(2, 150), max_size=60)
BALANCING = ["", "--balance-data", "--balance-by-flops"]


def sequences(lengths):
    return [
        TrainSequence(np.full(length, index, np.int32), np.arange(length - 1) % 2 == 1, (length - 1) // 2, index=index)
        for index, length in enumerate(lengths)
    ]


def indices(step):
    return [[sequence.index for sequence in batch.sequences] for batch in step.micro_batches]


def dynamic(ranks, size, budget=50):
    """At CP2, so a micro-batch holds twice the budget."""
    return f"""--actor-num-gpus-per-node {2 * ranks} --context-parallel-size 2 --global-batch-size {size}
        --use-dynamic-batch-size --max-tokens-per-gpu {budget}"""


@seeded
@given(sizes)
def test_first_fit_matches_its_definition(lengths):
    expected = []
    for item, length in enumerate(lengths):
        home = next((members for members in expected if sum(lengths[i] for i in members) + length <= 100), None)
        expected.append([item]) if home is None else home.append(item)
    assert first_fit(lengths, 100) == expected


@seeded
@given(sizes, st.integers(1, 8))
def test_partitions_differ_by_at_most_the_largest_item(lengths, count):
    parts = partition_equal_counts(lengths, count)
    assert sorted(item for part in parts for item in part) == list(range(len(lengths)))
    assert len(parts) == count and np.ptp([len(part) for part in parts]) <= 1
    assert np.ptp([sum(lengths[item] for item in part) for part in parts]) <= max(lengths, default=0)


@seeded
@given(st.data(), st.integers(1, 5), st.sampled_from(BALANCING))
def test_every_sample_is_trained_once_within_the_budget(configure, data, ranks, balancing):
    size = data.draw(st.integers(ranks, 24))
    lengths = data.draw(st.lists(st.integers(2, 150), min_size=size, max_size=3 * size))
    shares = pack_rollout(sequences(lengths), configure(f"{dynamic(ranks, size)} {balancing}"))
    assert [len(share) for share in shares] == [len(lengths) // size] * ranks
    for number, steps in enumerate(zip(*shares, strict=True)):
        expected = list(range(number * size, (number + 1) * size))
        batches = [members for step in steps for members in indices(step)]
        assert sorted(index for members in batches for index in members) == expected
        assert all(len(members) == 1 or 0 < sum(lengths[index] for index in members) <= 100 for members in batches)
        counts = [len(step.micro_batches) for step in steps]
        assert min(counts) >= 1
        assert np.ptp(counts) == 0 or (np.ptp(counts) == 1 and len(batches) == size)
        tokens = sum(max(1, (lengths[index] - 1) // 2) for index in expected)
        assert {(step.global_batch_size, step.global_token_count) for step in steps} == {(size, tokens)}


@seeded
@given(sizes, st.integers(1, 5), st.sampled_from(BALANCING))
def test_validation_takes_any_count(configure, lengths, ranks, balancing):
    steps = pack_validation(sequences(lengths), configure(f"{dynamic(ranks, 8)} {balancing}"))
    batches = [members for step in steps for members in indices(step)]
    assert len(steps) == ranks
    assert sorted(index for members in batches for index in members) == list(range(len(lengths)))
    assert all(len(members) == 1 or 0 < sum(lengths[index] for index in members) <= 100 for members in batches)


def test_static_batches_go_round_the_ranks_in_order(configure):
    config = configure("--actor-num-gpus-per-node 2 --micro-batch-size 2 --global-batch-size 8")
    first, second = pack_rollout(sequences([9] * 8), config)
    assert (indices(first[0]), indices(second[0])) == ([[0, 1], [4, 5]], [[2, 3], [6, 7]])


@pytest.mark.parametrize(("spread", "bound"), [(0.5, 1.01), (1, 1.15)])
def test_balancing_evens_out_long_tailed_lengths(configure, spread, bound):
    lengths = np.random.default_rng(0).lognormal(9, spread, 256).clip(100, 131072).astype(int).tolist()

    def imbalance(flags):
        config = configure(f"{dynamic(8, 256, 65536)} {flags}")
        work = [
            sum(forward_flops(config.architecture, n, n - 1) for batch in step.micro_batches for n in batch.lengths)
            for (step,) in pack_rollout(sequences(lengths), config)
        ]
        return max(work) / np.mean(work)

    assert imbalance("--balance-by-flops") <= imbalance("--balance-data") < imbalance("")
    assert imbalance("--balance-by-flops") < bound


def test_an_oversize_sample_is_kept_whole_with_a_warning(configure, caplog):
    ((step,),) = pack_rollout(sequences([40, 101, 60]), configure(dynamic(1, 3)))
    assert indices(step) == [[0, 2], [1]]
    assert "sample 1, with 101 tokens" in caplog.text


def test_ranks_that_share_experts_always_run_equally_many_micro_batches(configure, tmp_path):
    experts = f"--hf-checkpoint {qwen35_shapes(tmp_path, '35B-A3B')} --expert-model-parallel-size 4"
    shares = pack_rollout(sequences([90, 80, 70, 60, 60]), configure(f"{dynamic(2, 5)} {experts}"))
    assert [indices(step) for (step,) in shares] == [[[0], [2], [4]], [[1], [3], []]]


@pytest.mark.parametrize(("stages", "count"), [(1, 3), (2, 1), (2, 7), (4, 2), (4, 9)])
def test_equal_micro_batches_leave_the_textbook_bubble(stages, count):
    run = run_in_order([1] * count, [1] * stages)
    assert (run.time, run.idle) == pytest.approx((3 * (count + stages - 1), (stages - 1) / (count + stages - 1)))


def test_a_stage_runs_one_forward_ahead_of_the_last():
    # Worked by hand. The first stage ends F0 F1 B0 F2 B1 B2 at 1, 5, 7, 8, 25, 27; the second F0 B0 F1 B1 F2 B2 at
    # 2, 4, 9, 17, 18, 20.
    assert simulate_pipeline([[1, 4, 1]] * 2, [[2, 8, 2]] * 2).time == 27


def test_long_tailed_micro_batches_keep_two_stages_busy(configure):
    lengths = np.random.default_rng(0).lognormal(10, 0.8, 128).clip(100, 131072).astype(int).tolist()
    config = configure(
        "--actor-num-gpus-per-node 2 --pipeline-model-parallel-size 2 --global-batch-size 128 --micro-batch-size 1"
    )
    ((step,),) = pack_rollout(sequences(lengths), config)
    order = [index for (index,) in indices(step)]
    costs = np.array([forward_flops(config.architecture, n, n - 1) for n in lengths], float)
    assert sorted(order) == list(range(128))
    assert run_in_order(costs[order], [1, 1]).idle < 0.05 < 0.2 < run_in_order(costs, [1, 1]).idle


def imbalance_of(lengths, ranks, multiple):
    layout = SequenceLayout([*lengths], multiple=multiple * 2 * ranks)  # as one block, padded as `ranks` would pad it
    work = np.zeros(layout.local_tokens)
    work[: sum(lengths)] = layout.host_positions()[: sum(lengths)] + 0.5
    blocks = work.reshape(2 * ranks, -1).sum(1)
    return (blocks + blocks[::-1]).max() * ranks / work.sum()


@seeded
@given(st.lists(st.integers(1, 5000), min_size=1, max_size=30), st.integers(2, 8))
def test_balancing_a_pack_only_reorders_it_and_never_harms(lengths, ranks):
    order = balanced_order(lengths, ranks, multiple=8)
    assert sorted(order) == list(range(len(lengths)))
    assert imbalance_of([lengths[n] for n in order], ranks, 4) <= imbalance_of(lengths, ranks, 4) + 1e-9


def test_packs_are_ordered_for_even_attention(configure):
    lengths = [10_000, 60_000, 20_000, 30_000]
    flags = "--actor-num-gpus-per-node 8 --context-parallel-size 8 --micro-batch-size 4 --global-batch-size 4"
    ((step,),) = pack_rollout(sequences(lengths), configure(flags))
    assert imbalance_of(step.micro_batches[0].lengths, 8, 1) == min(
        imbalance_of(order, 8, 1) for order in permutations(lengths)
    )


def test_a_rollout_must_fill_a_step(configure):
    with pytest.raises(JobError, match=r"3 samples.*--global-batch-size 4"):
        pack_rollout(sequences([5] * 3), configure("--global-batch-size 4"))
