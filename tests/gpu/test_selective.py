"""The selective scan's compiled kernels against the float64 recurrence, at Nemotron 3 Nano's head size."""

import pytest
import torch
import torch.distributed as dist

from harness.ops.selective import selective_case
from harness.ranks import run_ranks
from slimecp import ops
from tests.gpu.sizes import DEVICE, ON_GPU, START_METHOD, TOLERANCES
from tests.gpu.test_ops import check, needs_gpu

HEADS = (2, 16, 128, 64) if ON_GPU else (1, 1, 16, 16)
LENGTHS = [1, 3, 63, 65, 900, 130] if ON_GPU else [30]  # the definition keeps a state per token


def case_of(dtype=torch.bfloat16):
    return selective_case(LENGTHS, *HEADS, rates=(1e-3, 30)).to(dtype, DEVICE)


def run_on_a_rank():
    return {name: x.cpu() for name, x in case_of().run("triton", dist.group.WORLD).items()}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=["bf16", "fp32"])
def test_selective_parity(dtype, record_property):
    case = case_of(dtype)
    check(case, case.run("triton"), record_property)


@pytest.mark.parametrize("cp", [2, 4] if ON_GPU else [2])
def test_selective_ranks_sharing_the_card(cp, record_property):
    results = run_ranks(cp, run_on_a_rank, start_method=START_METHOD)[0]
    check(case_of(), results, record_property)


@needs_gpu
@pytest.mark.parametrize("heads", [(4, 32, 128, 64), (2, 32, 128, 80)], ids=["30B-A3B", "9B"])
def test_mamba_start_up_check(heads):
    ops.check_mamba_backend("triton", *heads, 4, torch.bfloat16, DEVICE)


@needs_gpu
def test_selective_repeats_bit_for_bit():
    case = case_of()
    first = case.run("triton")
    for _ in range(20):
        assert all(torch.equal(x, first[name]) for name, x in case.run("triton").items())
