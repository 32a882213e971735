import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.training import grouped_sequences
from slimecp.batch import ROUTED_EXPERTS, TrainSequence
from slimecp.packing import pack_rollout
from slimecp.planner.flops import forward_flops
from slimecp.planner.workload import Workload

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@pytest.fixture(scope="module")
def pack(configure):
    def run(sequences, batching, mode="auto", ranks=1):
        flags = f"--actor-num-gpus-per-node {ranks} --global-batch-size {len(sequences)} --share-prefixes {mode}"
        return [step.micro_batches for (step,) in pack_rollout(sequences, configure(f"{flags} {batching}"))]

    return run


def budget(tokens):
    return f"--use-dynamic-batch-size --max-tokens-per-gpu {tokens}"


def contents(batches):
    return [sorted(sequence.index for sequence in batch.sequences) for batch in batches]


def of_tokens(*rows):
    return [TrainSequence(np.array(row, np.int32), np.ones(1, bool), 1, index=n) for n, row in enumerate(rows)]


def test_a_group_stays_together_and_its_prefix_counts_once(pack):
    sequences = grouped_sequences([(100, [10] * 4), (90, [10] * 4)])
    first, second = pack(sequences[::2] + sequences[1::2], budget(140), ranks=2)
    assert contents(first + second) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert first[0].shared == [0, 100, 100, 100]


@pytest.mark.parametrize("batching", [budget(139), "--micro-batch-size 3"])
def test_a_group_that_is_too_large_is_split_and_each_part_has_a_copy(pack, batching):
    [batches] = pack(grouped_sequences([(100, [10] * 6)]), batching)
    assert [batch.shared for batch in batches] == [[0, 100, 100]] * 2


def test_a_lone_group_is_divided_so_that_no_rank_is_idle(pack):
    shares = pack(grouped_sequences([(100, [10] * 4)]), budget(1000), ranks=2)
    assert [batch.shared for (batch,) in shares] == [[0, 100]] * 2


def test_auto_splits_a_group_rather_than_load_one_rank_more_than_unshared_samples_would(pack):
    shares = pack(grouped_sequences([(30, [70] * 4)] * 3), f"{budget(1000)} --balance-by-flops", ranks=2)
    assert [sum(sum(batch.lengths) - sum(batch.shared) for batch in share) for share in shares] == [480, 480]


def test_prefixes_nest_and_chance_agreements_are_passed_over(pack):
    document, questions = [1] * 200, ([2] * 40, [3] * 30)
    answers = [4, 4, *[5] * 50], [4, 4, *[6] * 50], [7] * 52
    sequences = of_tokens(*(document + question + answer for answer in answers for question in questions))
    [[batch]] = pack(sequences, budget(582))
    assert ([each.index for each in batch.sequences], batch.shared) == (
        [0, 2, 4, 1, 3, 5],
        [0, 240, 240, 200, 230, 230],
    )


def test_auto_leaves_a_small_saving_alone_where_on_takes_it(pack):
    sequences = grouped_sequences([(3, [200] * 4), (1, [150] * 4)])
    [auto], [off], [on] = (pack(sequences, budget(810), mode) for mode in ("auto", "off", "on"))
    assert [batch.sequences for batch in auto] == [batch.sequences for batch in off]
    assert not any(any(batch.shared) for batch in auto)
    assert [batch.shared for batch in on] == [[0, 3, 3, 3], [0, 1, 1, 1]]


def test_a_users_own_loss_gets_whole_samples(pack):
    flags = f"{budget(1000)} --loss-type custom_loss --custom-loss-function-path some.loss"
    assert pack(grouped_sequences([(100, [10] * 2)]), flags)[0][0].shared == [0, 0]


def test_a_flag_that_can_have_no_effect_is_reported(configure):
    notices = configure("--share-prefixes on --micro-batch-size 1").notices
    assert any("--share-prefixes" in line and "one sample" in line for line in notices)
    assert "--share-prefixes" not in str(configure("--share-prefixes on").notices)


def test_tokens_are_shared_only_while_their_routings_agree(pack):
    sequences, experts = grouped_sequences([(100, [10] * 4)]), np.tile(np.uint8([0, 1]), (4, 110, 3, 1))
    experts[1, 60, 2], experts[2, 5, 0] = (0, 2), (1, 0)  # the order of a token's experts is of no account
    routed = [each.with_columns({ROUTED_EXPERTS: rows}) for each, rows in zip(sequences[:3], experts, strict=False)]
    [[batch]] = pack([*routed, sequences[3]], budget(1000))
    assert sorted(batch.shared) == [0, 0, 60, 100]


@seeded
@given(st.data(), st.sampled_from(["auto", "on"]), st.integers(1, 4), st.sampled_from(["", "--balance-by-flops"]))
def test_random_forests_are_packed_whole_within_the_budget(pack, configure, data, mode, ranks, balancing):
    rows = [[0, 0]]
    for _ in range(data.draw(st.integers(ranks, 16))):
        earlier = data.draw(st.sampled_from(rows))
        rows.append(
            [*earlier[: data.draw(st.integers(1, len(earlier)))], *[len(rows)] * data.draw(st.integers(0, 60)), 0]
        )
    shares = pack(of_tokens(*rows), f"{budget(120)} {balancing}", mode, ranks)
    batches = [batch for share in shares for batch in share]
    assert sorted(index for members in contents(batches) for index in members) == list(range(len(rows)))
    assert min(map(len, shares)) >= max(1, max(map(len, shares)) - 1)
    model = configure("").architecture
    for batch in batches:
        assert len(batch.sequences) == 1 or sum(batch.lengths) - sum(batch.shared) <= 120
        tokens = [each.tokens.tolist() for each in batch.sequences]
        for before, row, shared in zip([[], *tokens], tokens, batch.shared, strict=False):
            assert len(row[:shared]) == shared and before[:shared] == row[:shared]
        saved = sum(forward_flops(model, shared, 0) for shared in batch.shared)
        assert mode == "on" or not 0 < saved < sum(forward_flops(model, n, 1) for n in batch.lengths) / 10


@pytest.mark.parametrize("batching", ["--micro-batch-size 8", "--micro-batch-size 3", budget(4400), budget(10_000)])
def test_the_planner_expects_what_packing_does(pack, configure, batching):
    flags = f"{batching} --rollout-max-prompt-len 4000 --rollout-max-response-len 100 --n-samples-per-prompt 8"
    [batches] = pack(grouped_sequences([(4000, [100] * 8)] * 6), batching)
    found = [Workload.of_lengths(batch.lengths, batch.shared) for batch in batches]
    count, mean = Workload.of_step(configure(flags), 4100, 48)
    assert count == len(found)
    assert mean.micro_batch_tokens == pytest.approx(np.mean([work.micro_batch_tokens for work in found]), abs=1)
    assert mean.pairs == pytest.approx(np.mean([work.pairs for work in found]), abs=1)
    largest = max(work.micro_batch_tokens for work in found)
    assert largest <= Workload.of(configure(flags), 4100).micro_batch_tokens <= 1.05 * largest
    assert Workload.of_step(configure(f"{flags} --share-prefixes off"), 4100, 48)[1].known_pairs is None
