"""Retention's ops against float64 definitions, and its kernels against the cards' limits."""

import pytest
import torch
import torch.distributed as dist

from harness.ops.cases import fused_view, retention_case
from harness.ops.compiler import SHARED_BYTES, TENSOR_MEMORY_COLUMNS, compiling, one_rank_of
from harness.ranks import run_ranks
from slimecp import ops
from slimecp.ops.replay import Tape
from slimecp.ops.retention.torch_scan import TorchRetention
from tests.ops.test_compile import MAX_SPILLED_BYTES, TENSOR_CORES
from tests.ops.test_parity import AROUND_AN_EDGE, RAGGED, SHORTER_THAN_THE_HALO, check_all

CASES = [retention_case(pack) for pack in (RAGGED, [7, 600, 40], *SHORTER_THAN_THE_HALO, *AROUND_AN_EDGE)]


@pytest.mark.parametrize("cp", [1, 2, 3, 4])
def test_torch_matches_the_recurrence(cp):
    check_all(cp, "torch", CASES)


@pytest.mark.parametrize("cp", [1, 2, 3, 4])
def test_triton_matches_the_recurrence(cp):
    check_all(cp, "triton", [retention_case([3, 0, 270, 1, 20], heads=1 + cp % 2)])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_3b_models_heads_in_half_precision(backend):
    case = retention_case([24], heads=1, key_dim=256, value_dim=428).to(torch.float16)
    results = run_ranks(2, lambda: case.run(backend, dist.group.WORLD))[0]
    case.check(results, 3e-3)
    assert results["out"].dtype == torch.float16


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_rotation_turns_adjacent_pairs(backend):
    x, d_out, angles, scale = torch.randn(9, 3, 12), torch.randn(9, 3, 12), torch.randn(9, 6), torch.rand(9, 3)
    cos, sin = angles.cos(), angles.sin()
    matrices = torch.stack([cos, -sin, sin, cos], -1).view(9, 1, 6, 2, 2)
    expected = (matrices @ x.requires_grad_().view(9, 3, 6, 2, 1)).view(x.shape) * scale[..., None]
    found = ops.rotate_pairs(fused_view(x), cos, sin, scale, backend)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, d_out) for out in (found, expected)))


def test_a_replay_scans_nothing_again(monkeypatch):
    case, tape = CASES[0], Tape({"scan"})
    with tape.running(), torch.no_grad():
        case.op(*case.tokens.values(), ops.SequenceLayout(case.lengths), "torch")
    monkeypatch.setattr(TorchRetention, "outputs", None)
    with tape.running():
        case.check(case.run("torch"))


def test_the_start_up_check_notices_a_wrong_kernel(monkeypatch):
    from slimecp.ops.retention.triton_scan import TritonRetention

    ops.check_retention_backend("triton", 2, 16, 24, torch.bfloat16, "cpu")
    sweep = TritonRetention._sweep
    monkeypatch.setattr(TritonRetention, "_sweep", lambda *args: (sweep(*args), args[-1] is None or args[-1].zero_()))
    with pytest.raises(RuntimeError, match=r"retention .* differs"):
        ops.check_retention_backend("triton", 2, 16, 24, torch.float32, "cpu")


def test_bad_arguments():
    x, layout = torch.zeros(4, 2, 8), ops.SequenceLayout([4])
    with pytest.raises(ValueError, match=r"log_decay \[3\]"):
        ops.causal_retention(x, x, x, torch.zeros(3), layout)
    with pytest.raises(ValueError, match="would get no gradient"):
        ops.causal_retention(x, x, x, torch.zeros(2, requires_grad=True), layout)


def launches_of_the_3b(card, lengths):
    with one_rank_of(4, rank=1) as group, compiling(card) as launches, torch.device("meta"):
        layout, widths = ops.SequenceLayout(lengths, group), [2560, 2560, 4280, 4280]
        projected = torch.empty(layout.local_tokens, sum(widths), dtype=torch.bfloat16, requires_grad=True)
        q, k, v, _ = (x.unflatten(1, (10, -1)) for x in projected.split(widths, dim=1))
        angles, scale = torch.empty(len(q), 128), torch.empty(len(q), 10)
        q, k = (ops.rotate_pairs(x, angles, angles, scale, "triton") for x in (q, k))
        out = ops.causal_retention(q, k, v, torch.empty(10), layout, "triton")
        out.backward(torch.empty_like(out))
    return launches


@pytest.mark.parametrize("card", [80, 90, 100])
@pytest.mark.slow
def test_the_3b_models_kernels_compile_and_fit(card):
    launches = launches_of_the_3b(card, [65536])
    assert {x.name for x in launches} == {"rotation_kernel", "sweep_kernel", "read_kernel"}
    for x in launches:
        assert x.shared_bytes <= SHARED_BYTES[card], x
        assert x.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, x
        assert x.stack_bytes <= MAX_SPILLED_BYTES[card], x
        assert x.scalar_products == 0, x
        assert not x.products or TENSOR_CORES[card] in x.binary.asm["ptx"], x
    if card == 90:
        assert {x.binary.hash for x in launches_of_the_3b(card, [999, 17])} <= {x.binary.hash for x in launches}
