from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.ranks import run_ranks
from slimecp.ops import SequenceLayout
from slimecp.ops.scan.spans import plan_spans

packs = st.lists(st.integers(0, 300), max_size=8)
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def all_ranks(lengths, cp, multiple=1):
    layouts = []
    for rank in range(cp):
        with patch.multiple(dist, get_world_size=lambda group: cp, get_rank=lambda group, rank=rank: rank):
            layouts.append(SequenceLayout(lengths, object(), multiple=multiple))
    return layouts


@seeded
@given(packs, st.integers(1, 9), st.integers(1, 12))
def test_every_token_has_one_owner_and_keeps_its_position(lengths, cp, multiple):
    total, layouts = sum(lengths), all_ranks(lengths, cp, multiple)
    positions = torch.tensor([position for length in lengths for position in range(length)], dtype=torch.int64)
    size = layouts[0].local_tokens
    assert size % multiple == 0
    assert 0 <= size * cp - total <= 2 * multiple * cp
    assert sorted(torch.cat([layout.token_index("cpu") for layout in layouts]).tolist()) == list(range(size * cp))
    for layout in layouts:
        index = layout.token_index("cpu")
        real = index < total
        assert torch.equal(layout.shard(torch.arange(1, total + 1)), (index + 1) * real)
        assert torch.equal(layout.positions("cpu")[real], positions[index[real]])


@seeded
@given(packs, st.integers(1, 5), st.sampled_from([None, 8, 24]))
def test_links_cover_exactly_the_rest_of_the_sample(lengths, cp, limit):
    """Stands the list of a span's tokens in for its summary, and concatenation for composition."""
    layouts = all_ranks(lengths, cp)
    plans = [plan_spans(layout, limit, 8) for layout in layouts]
    indices = [layout.token_index("cpu").tolist() for layout in layouts]
    edges = sorted({0, *torch.tensor(lengths, dtype=torch.int64).cumsum(0).tolist(), cp * layouts[0].local_tokens})
    for reverse in (False, True):
        order, tables = slice(None, None, -1 if reverse else 1), []
        for plan, index in zip(plans, indices, strict=True):
            table = {s.slot: index[s.start : s.start + s.length][order] for s in plan.spans if s.links(not reverse)}
            for merge in plan.merges_bwd if reverse else plan.merges_fwd:
                table[merge.slot] = [token for link in merge.links for token in table[link]]
            tables.append(table)
        for plan, index, table in zip(plans, indices, tables, strict=True):
            assert sum(span.length for span in plan.spans) == len(index)
            for span in plan.spans:
                first = index[span.start]
                begin, end = max(e for e in edges if e <= first), min(e for e in edges if e > first)
                parts = [table[n] if n >= 0 else tables[~n // 2][~n % 2] for n in span.links(reverse)]
                wanted = range(end - 1, first + span.length - 1, -1) if reverse else range(begin, first)
                assert [token for part in parts for token in part] == list(wanted)


def test_a_rank_holds_an_early_block_and_its_mirror():
    assert [layout.token_index("cpu").tolist() for layout in all_ranks([8], 2)] == [[0, 1, 6, 7], [2, 3, 4, 5]]


def test_attention_imbalance():
    assert all_ranks([4096], 8)[0].attention_imbalance() == 1
    # Rank 0 has 1 + 2 and 1 + 1 pairs, rank 1 has 3 + 4 and 5 + 6.
    assert all_ranks([6, 1, 1], 2)[1].attention_imbalance() == pytest.approx(18 / 11.5)


def test_gather_inverts_shard_for_any_dtype_and_in_the_gradient():
    wholes = [torch.arange(11), torch.arange(11) % 2 == 0, torch.randn(11, 2, 3).bfloat16()]

    def run():
        layout = SequenceLayout(torch.tensor([4, 7]), dist.group.WORLD)
        local = layout.shard(torch.ones(11)).requires_grad_()
        (layout.gather(local) * wholes[0]).sum().backward()
        return [layout.gather(layout.shard(x)) for x in wholes], layout.gather(local.grad)

    for gathered, grad in run_ranks(3, run):
        assert all(map(torch.equal, gathered, wholes))
        assert grad.tolist() == list(range(11))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="negative"):
        SequenceLayout([3, -1])
    with pytest.raises(ValueError, match="multiple"):
        SequenceLayout([3], multiple=0)
    with pytest.raises(ValueError, match="holds 3 tokens in all, but the tensor has 4"):
        SequenceLayout([3]).shard(torch.zeros(4))
