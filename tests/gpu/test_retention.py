"""Retention's compiled kernels against the float64 recurrence, at the 3B model's head size."""

import pytest
import torch
import torch.distributed as dist

from harness.ops.cases import retention_case
from harness.ranks import run_ranks
from slimecp import ops
from tests.gpu.sizes import DEVICE, ON_GPU, START_METHOD, TOLERANCES
from tests.gpu.test_ops import check, needs_gpu

HEADS = (3, 256, 428) if ON_GPU else (1, 16, 24)
LENGTHS = [1, 3, 127, 129, 900, 130] if ON_GPU else [30, 2]  # the definition keeps a state per token


def case_of(dtype=torch.bfloat16):
    return retention_case(LENGTHS, *HEADS).to(dtype, DEVICE)


def run_on_a_rank():
    return {name: x.cpu() for name, x in case_of().run("triton", dist.group.WORLD).items()}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=["bf16", "fp32"])
def test_retention_parity(dtype, record_property):
    case = case_of(dtype)
    check(case, case.run("triton"), record_property)


@pytest.mark.parametrize("cp", [2, 4] if ON_GPU else [2])
def test_retention_ranks_sharing_the_card(cp, record_property):
    results = run_ranks(cp, run_on_a_rank, start_method=START_METHOD)[0]
    check(case_of(), results, record_property)


@needs_gpu
@pytest.mark.parametrize("heads", [(10, 256, 428), (2, 48, 80)], ids=["3B", "odd sizes"])
def test_retention_start_up_check(heads):
    ops.check_retention_backend("triton", *heads, torch.bfloat16, DEVICE)


@needs_gpu
def test_retention_repeats_bit_for_bit():
    case = case_of()
    first = case.run("triton")
    for _ in range(20):
        assert all(torch.equal(x, first[name]) for name, x in case.run("triton").items())
