"""Mamba-2's ops against float64 definitions, and its kernels against the cards' limits."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from harness.ops.bounds import checking_bounds
from harness.ops.cases import Case, random_pack
from harness.ops.compiler import SHARED_BYTES, TENSOR_MEMORY_COLUMNS, compiling, one_rank_of
from harness.ops.fla_stand_in import import_fla
from harness.ops.meters import Dispatches
from harness.ops.selective import FLA_ALONE, NANO_AT_TP2, OURS, interpreted_launches, run_layer_ops, selective_case
from harness.ranks import run_ranks
from slimecp import ops
from slimecp.ops.replay import Tape
from slimecp.ops.selective.torch_scan import TorchSelective
from tests.ops.test_bfloat16 import U
from tests.ops.test_compile import TENSOR_CORES


def random_case(seed, most_heads):
    """Odd seeds share prefixes."""
    random = np.random.default_rng(seed)
    lengths, shared = random_pack(random, shares=seed % 2)
    groups = int(random.integers(1, 3))
    heads = groups * int(random.integers(1, most_heads // groups + 1))
    rates = 1e-3, float(random.choice([0.01, 1, 30]))
    case = selective_case(lengths, groups, heads, *map(int, random.choice([5, 16, 24], 2)), rates, seed)
    return replace(case, shared=shared)


@pytest.mark.parametrize("cp", [1, 2, 3, 4, 8])
def test_random_packs_match_the_recurrence(cp):
    runs = [(random_case(100 * cp + n, 6), "torch") for n in range(6)]
    runs += [(random_case(100 * cp + n, 2), "triton") for n in (range(2) if cp < 3 else [1 - cp % 2])]
    runs.append((selective_case([2, 1], heads=1), "triton" if cp == 3 else "torch"))  # ranks hold only padding

    def run():
        with checking_bounds():
            return [case.run(name, dist.group.WORLD, balanced=cp > 2, padding=3.0) for case, name in runs]

    for (case, _), results in zip(runs, run_ranks(cp, run)[-1], strict=True):
        case.check(results)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_heads_that_span_several_tiles(backend):
    case = selective_case([70], 1, 2, key_dim=136, value_dim=80)
    case.check(case.run(backend))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_any_decay_and_any_step(backend):
    """Steps run from 1e-7 to 15, and a token may keep all of the state or nothing."""
    case = selective_case([100], 1, 4, rates=(1e-6, 1e5))
    case.tokens["dt"] *= 5
    case.check(case.run(backend), 1e-3)


def test_bfloat16_lies_within_its_roundings_head_by_head():
    """The last heads forget nearly all at each token. Their decay's gradient is a small difference of large terms."""
    case = replace(selective_case([150, 230], 1, 4, 32, 32, rates=(1e-3, 60)), shared=[0, 70]).to(torch.bfloat16)
    results = run_ranks(2, lambda: case.run("triton", dist.group.WORLD))[0]
    roundings = len(("written", "state", "weights", "result"))
    for name, expected in case.expected.items():
        axes = 0 if name in case.weights else [axis for axis in range(expected.ndim) if axis != 1]
        errors = (results[name] - expected).norm(dim=axes) / expected.norm(dim=axes)
        # Each rank rounds its share of a weight's gradient, and their sum is rounded again.
        assert errors.max() <= math.sqrt((roundings + 2 * (name in case.weights)) / 3) * U, (name, errors)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_group_norm_and_the_squared_relu(backend):
    x, gate, d_out = torch.randn(3, 70, 3, 40, generator=torch.Generator().manual_seed(0))

    def norm(x, gate, weight):
        return F.rms_norm(x * F.silu(gate), (40,), eps=1e-5) * weight.view(3, 40)

    def our_norm(*inputs):
        return ops.gated_group_norm(*inputs[:3], 1e-5, backend)

    cases = [Case([70], {"x": x, "gate": gate}, d_out, norm, our_norm, {"weight": x[0].flatten()})]
    for scale in {}, {"scale": gate[..., 0]}:
        definition = lambda x, *scale: x.relu() ** 2 * (scale[0][..., None] if scale else 1)  # noqa: E731
        ours = lambda *inputs: ops.squared_relu(*inputs[:-2], backend=backend)  # noqa: E731
        cases.append(Case([70], {"x": x, **scale}, d_out, definition, ours))
    for case in cases:
        case.check(case.run(backend), 1e-5)


def test_a_replay_scans_nothing_again(monkeypatch):
    case, tape = selective_case([70, 9]), Tape({"scan"})
    with tape.running(), torch.no_grad():
        case.op(*case.tokens.values(), *case.weights.values(), ops.SequenceLayout(case.lengths), "torch")
    monkeypatch.setattr(TorchSelective, "outputs", None)
    with tape.running():
        case.check(case.run("torch"))


def test_the_start_up_check_notices_a_lost_state(monkeypatch):
    from slimecp.ops.selective.triton_scan import TritonSelective

    ops.check_mamba_backend("triton", 1, 1, 16, 16, 4, torch.bfloat16, "cpu", cp_size=2)
    folded = TritonSelective._folded
    monkeypatch.setattr(TritonSelective, "_folded", lambda *args, reverse: folded(*args, reverse) * (not reverse))
    with pytest.raises(RuntimeError, match=r"selective scan .* differs"):
        ops.check_mamba_backend("triton", 1, 1, 16, 16, 4, torch.float32, "cpu", cp_size=2)


def test_bad_arguments():
    case = selective_case([4], 2, 4)
    inputs, layout = case.tokens | case.weights, ops.SequenceLayout([4])
    three_groups = dict.fromkeys("qk", torch.zeros(4, 3, 16))
    for change, message in [
        ({"skips": torch.zeros(3)}, r"skips \[3\]"),
        (three_groups, "4 heads .* 3 groups"),
        ({"v": inputs["v"].half()}, "share a dtype"),
        ({name: x.double() for name, x in inputs.items()}, "got float64"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.selective_scan(**inputs | change, layout=layout, backend="triton")


def test_the_exchange_does_not_grow_with_length():
    def collectives(lengths):
        with one_rank_of(8, rank=3) as group, Dispatches() as meter:
            run_layer_ops(ops.SequenceLayout(lengths, group), **NANO_AT_TP2)
        return [(dtype, size) for _, dtype, size in meter.collectives]

    for lengths in [4096], [2**20], [100] * 50:
        assert collectives(lengths) == [(torch.float32, 8 * 2 * 32 * 128 * 65 * 4)] * 2


@pytest.mark.slow
def test_launches_and_bytes_beside_fla():
    def run():
        import_fla()
        shape = NANO_AT_TP2 | {"groups": 1, "heads": 2}
        return [interpreted_launches(kernel, None, 64, shape) for kernel in (OURS, FLA_ALONE)]

    [(ours, theirs)] = run_ranks(1, run)
    assert len(ours) < len(theirs)
    assert sum(x.bytes for x in ours) < sum(x.bytes for x in theirs)


def launches_of_nano(card, lengths):
    with one_rank_of(8, rank=3) as group, compiling(card) as launches:
        run_layer_ops(ops.SequenceLayout(lengths, group), **NANO_AT_TP2)
    return launches


@pytest.mark.slow
@pytest.mark.parametrize("card", [80, 90, 100])
def test_nanos_kernels_compile_without_spills(card):
    launches = launches_of_nano(card, [131072])
    kernels = "steps sweep fold read selective_gradients weight_sums group_norm_fwd group_norm_bwd add_rows"
    assert {x.name for x in launches} == {f"{name}_kernel" for name in kernels.split()}
    for x in launches:
        assert x.shared_bytes <= SHARED_BYTES[card], x
        assert x.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, x
        assert x.stack_bytes == x.scalar_products == 0, x
        assert not x.products or TENSOR_CORES[card] in x.binary.asm["ptx"], x
    if card == 90:
        assert {x.binary.hash for x in launches_of_nano(card, [999, 17])} <= {x.binary.hash for x in launches}
