"""The compiled kernels of Mamba-2 and KDA against float64 recurrences, at the released models' head sizes."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from harness.ops.kimi import kimi_case
from harness.ops.selective import selective_case
from harness.ranks import run_ranks
from slimecp import ops
from tests.gpu.sizes import DEVICE, ON_GPU, START_METHOD, TOLERANCES
from tests.gpu.test_ops import check, needs_gpu

CASES = {
    "Mamba-2": (selective_case, (2, 16, 128, 64) if ON_GPU else (1, 1, 16, 16)),
    "KDA": (kimi_case, (4, 128, 128) if ON_GPU else (1, 16, 16)),
}
each_scan = pytest.mark.parametrize("scan", CASES)
LENGTHS = [1, 3, 63, 65, 900, 130] if ON_GPU else [30]  # the definition keeps a state per token


def case_of(scan, dtype=torch.bfloat16):
    make, heads = CASES[scan]
    return make(LENGTHS, *heads, rates=(1e-3, 30)).to(dtype, DEVICE)


def run_on_a_rank(scan):
    return {name: x.cpu() for name, x in case_of(scan).run("triton", dist.group.WORLD).items()}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=["bf16", "fp32"])
@each_scan
def test_scan_parity(scan, dtype, record_property):
    case = case_of(scan, dtype)
    check(case, case.run("triton"), record_property)


@pytest.mark.parametrize("cp", [2, 4] if ON_GPU else [2])
@each_scan
def test_scan_ranks_sharing_the_card(scan, cp, record_property):
    results = run_ranks(cp, partial(run_on_a_rank, scan), start_method=START_METHOD)[0]
    check(case_of(scan), results, record_property)


@needs_gpu
@pytest.mark.parametrize("heads", [(4, 32, 128, 64), (2, 32, 128, 80)], ids=["30B-A3B", "9B"])
def test_mamba_start_up_check(heads):
    ops.check_mamba_backend("triton", *heads, 4, torch.bfloat16, DEVICE)


@needs_gpu
@pytest.mark.parametrize("heads", [16, 4], ids=["TP2", "TP8"])
def test_kimi_start_up_check(heads):
    ops.check_kimi_backend("triton", heads, 128, 4, torch.bfloat16, DEVICE)


@needs_gpu
@each_scan
def test_scan_repeats_bit_for_bit(scan):
    case = case_of(scan)
    first = case.run("triton")
    for _ in range(20):
        assert all(torch.equal(x, first[name]) for name, x in case.run("triton").items())
