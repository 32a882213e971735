"""With shared prefixes, outputs and gradients equal those of the float64 definitions run on each whole sample."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from harness.ops.cases import attention_case, convolution_case, delta_rule_case, retention_case
from harness.ranks import run_ranks
from slimecp.ops import SequenceLayout
from slimecp.ops.delta_rule import triton_scan

MAKERS = [attention_case, convolution_case, delta_rule_case, retention_case]


def groups(*specs):
    """Each group is a prefix length and its suffix lengths. Returns the lengths and what each sample shares."""
    samples = [(prefix + n, prefix * (i > 0)) for prefix, suffixes in specs for i, n in enumerate(suffixes)]
    return tuple(map(list, zip(*samples, strict=True)))


def random_forest(seed):
    random, lengths, shared = np.random.default_rng(seed), [0], [0]
    for _ in range(random.integers(2, 9)):
        common = int(random.choice([0, shared[-1], shared[-1], lengths[-1], random.integers(lengths[-1] + 1)]))
        lengths.append(common + int(random.choice([0, 1, 2, 3, 9, 20], p=[0.1, 0.1, 0.1, 0.1, 0.3, 0.3])))
        shared.append(common)
    return [*lengths, 5], [*shared, 0]


PACKS = [
    groups((1, [5, 0, 2]), (3, [1, 9]), (0, [7]), (63, [4, 30])),
    groups((64, [0, 3, 0]), (65, [1, 1, 40])),
    groups((3, [40, 40, 41])),  # most ranks hold no prefix token
    groups((2, [0, 1])),  # or only padding
]
NESTED = [40, 45, 33, 30, 60, 12], [0, 35, 30, 30, 10, 10]


@functools.cache
def cases(backend):
    packs = [*PACKS, NESTED, *map(random_forest, range(5))] if backend == "torch" else [NESTED]
    makers = MAKERS if backend == "torch" else MAKERS[1:]
    return [replace(make(lengths), shared=shared) for lengths, shared in packs for make in makers]


def check_all(cp, backend, cases):
    results = run_ranks(cp, lambda: [case.run(backend, dist.group.WORLD, balanced=cp > 2) for case in cases])
    for case, result in zip(cases, results[-1], strict=True):
        case.check(result)


@pytest.mark.parametrize(("backend", "cp"), [*(("torch", cp) for cp in (1, 2, 3, 4)), ("triton", 1), ("triton", 3)])
def test_ops_match_their_definitions(backend, cp):
    check_all(cp, backend, cases(backend))


def test_prefixes_and_suffixes_that_are_split_into_spans(monkeypatch):
    monkeypatch.setattr(triton_scan, "_MIN_SPAN", 64)
    lengths, shared = groups((150, [70, 5, 140]))
    check_all(2, "triton", [replace(delta_rule_case(lengths, 1, 1, 16, 24, log_decay=-1e-3), shared=shared)])


def test_a_prefix_is_held_once_and_positions_run_on():
    layout = SequenceLayout([4, 3, 4], shared=[0, 2, 3])
    tokens = torch.tensor([1, 2, 3, 4, 1, 2, 5, 1, 2, 5, 6])
    assert layout.shard(tokens).tolist() == [1, 2, 3, 4, 5, 6]
    assert layout.positions("cpu").tolist() == [0, 1, 2, 3, 2, 3]
    assert layout.token_index("cpu").tolist() == [0, 1, 2, 3, 6, 10]
    assert (layout.local_rows(np.arange(11)) + 1).tolist() == tokens.tolist()
    assert torch.equal(layout.gather(layout.shard(tokens)), tokens)


def test_impossible_sharing_is_named():
    for shared, message in [([1, 0], "sample 0 can share 0 to 0"), ([0, 4], "0 to 3 .* not 4"), ([0], "each of the 2")]:
        with pytest.raises(ValueError, match=message):
            SequenceLayout([3, 5], shared=shared)
