"""Outputs and every gradient against the float64 definitions, at every CP size."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from harness.ops.cases import attention_case, convolution_case, delta_rule_case, norm_case
from harness.ops.fla_stand_in import import_fla, interpreting_fla
from harness.ranks import run_ranks
from slimecp.ops import SequenceLayout, convolution
from slimecp.ops.delta_rule import torch_scan, triton_scan

CP_SIZES = [1, 2, 3, 4, 8]
RAGGED = [1, 2, 3, 4, 63, 64, 65, 0, 201]
# 96 tokens divide evenly at every CP size, and 48 is always a block's edge.
AROUND_AN_EDGE = [[48 + offset, 48 - offset] for offset in range(-3, 4)]
SHORTER_THAN_THE_HALO = [[1], [5, 2], [13]]  # these also leave some ranks with only padding


@functools.cache
def cases(backend):
    packs = [RAGGED, *SHORTER_THAN_THE_HALO, *AROUND_AN_EDGE]
    if backend == "torch":
        return [
            *(make(pack) for make in (delta_rule_case, convolution_case, attention_case) for pack in packs),
            delta_rule_case([7, 300, 40], 2, 6, key_dim=80, value_dim=24),
            attention_case([7, 300, 40], heads=3, kv_heads=1, dim=256),
            *(convolution_case([20, 9], width=width) for width in (1, 2, 7)),
            norm_case([37]),
        ]
    # The interpreter is slow, and both back ends share the code that finds the edges.
    return [
        delta_rule_case(RAGGED, 1, 2, key_dim=24, value_dim=40),
        delta_rule_case([5, 2], 1, 1),
        *(convolution_case(pack) for pack in (RAGGED, [5, 2], [47, 49], [46, 50])),
    ]


def check_all(cp, backend, cases, **options):
    results = run_ranks(cp, lambda: [case.run(backend, dist.group.WORLD, **options) for case in cases])
    for case, *per_rank in zip(cases, *results, strict=True):
        for result in per_rank:
            case.check(result)


@pytest.mark.parametrize("cp", CP_SIZES)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_ops_match_their_definitions(backend, cp):
    check_all(cp, backend, cases(backend))


@pytest.mark.parametrize(("backend", "cp"), [("torch", 1), ("torch", 3), ("triton", 2)])
def test_scales_value_widths_biases_and_sigmoid_gates(backend, cp):
    pack = [7, 130, 40]
    made = [convolution_case(pack, bias=True), norm_case([9], activation="sigmoid")]
    made += [attention_case(pack, dim=24, **options) for options in ({"scale": 0.4}, {"value_dim": 16})]
    made.append(attention_case(pack, value_dim=24, scale=0.1))
    check_all(cp, backend, [*made, *(replace(case, shared=[0, 5, 21]) for case in made if case.lengths == pack)])


@pytest.mark.parametrize("cp", [1, 3])
def test_spans_split_inside_a_card(monkeypatch, cp):
    monkeypatch.setattr(triton_scan, "_MIN_SPAN", 64)
    check_all(cp, "triton", [delta_rule_case([70, 730, 10], 1, 1, log_decay=-1e-3)])


@pytest.mark.parametrize("cp", [1, 2])
def test_states_carry_across_the_torch_back_ends_batches(monkeypatch, cp):
    monkeypatch.setattr(torch_scan, "_BATCH_ELEMENTS", 1)
    check_all(cp, "torch", [delta_rule_case([64, 500, 33, 128], log_decay=-1e-3)])


def test_the_torch_convolution_in_slices_of_channels(monkeypatch):
    monkeypatch.setattr(convolution, "_SLICE_ELEMENTS", 1)
    check_all(2, "torch", [convolution_case([20, 9], channels=150)])


def test_blocks_paired_by_cost():
    packs = [[70, 9, 40], [10, 10, 60, 3, 37]]
    made = [make(pack) for make in (delta_rule_case, convolution_case, attention_case) for pack in packs]
    check_all(4, "torch", made, balanced=True)

    def imbalances():
        layouts = [SequenceLayout(packs[0], dist.group.WORLD, balanced=balanced) for balanced in (True, False)]
        return [layout.attention_imbalance() for layout in layouts]

    paired, mirrored = run_ranks(4, imbalances)[0]
    assert paired < 1.1 and mirrored > 1.3


def test_padding_to_a_multiple():
    check_all(3, "torch", [make([30, 41]) for make in (delta_rule_case, convolution_case, attention_case)], multiple=16)


@pytest.mark.parametrize("tiling", [(128, 128), (64, 32)], ids=["hopper", "ampere"])
def test_triton_at_the_models_head_size(monkeypatch, tiling):
    rows, columns = tiling
    monkeypatch.setattr(triton_scan._Tiling, "choose", lambda v, blocks: triton_scan._Tiling(rows, 8, 2, columns, 2))
    check_all(2, "triton", [delta_rule_case([100], 1, 2, 128, 128)])


@pytest.mark.parametrize(
    "case",
    [
        delta_rule_case([70], 2, 6),
        convolution_case([70, 9], channels=100, width=2),
        convolution_case([70], width=1),
        norm_case([700], heads=3, dim=24),
        norm_case([5], heads=2, dim=128),
    ],
    ids=["grouped heads", "width 2", "width 1", "norm", "wide norm"],
)
def test_triton_shapes(case):
    case.check(case.run("triton"))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_half_precision(backend, dtype, tolerance):
    made = [delta_rule_case([150], 1, 1), convolution_case([30, 9]), norm_case([9]), attention_case([30, 9])]
    made = [case.to(dtype) for case in made]
    results = run_ranks(2, lambda: [case.run(backend, dist.group.WORLD) for case in made])[0]
    for case, result in zip(made, results, strict=True):
        case.check(result, tolerance)
        assert result["out"].dtype == dtype


@pytest.mark.parametrize("make", [delta_rule_case, convolution_case, attention_case])
def test_the_comparison_notices_a_lost_cross_rank_gradient(monkeypatch, make):
    start_all_gather, reduce_scatter = SequenceLayout.start_all_gather, SequenceLayout.start_reduce_scatter

    def lose_summaries(layout, local):
        in_backward = torch._C._current_graph_task_id() >= 0
        return start_all_gather(layout, local * 0 if in_backward and make is delta_rule_case else local)

    monkeypatch.setattr(SequenceLayout, "start_all_gather", lose_summaries)
    monkeypatch.setattr(SequenceLayout, "start_reduce_scatter", lambda layout, x: reduce_scatter(layout, x * 0))
    case = make([200])
    errors = case.errors(run_ranks(2, lambda: case.run("torch", dist.group.WORLD))[0])
    assert errors["out"] < 2e-4
    assert max(errors.values()) > 0.05


@pytest.mark.slow
def test_the_fla_back_end_under_cp():
    """FLA's real kernels, in the interpreter."""
    case = delta_rule_case([9, 100, 11], 1, 2)

    def run():
        import_fla()
        with interpreting_fla():
            return case.run("fla", dist.group.WORLD), case.run("fla") if dist.get_rank() == 0 else None

    for result in run_ranks(2, run)[0]:
        case.check(result)
