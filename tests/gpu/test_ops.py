"""The compiled kernels against the float64 definitions."""

import functools
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from harness.ops.cases import attention_case, convolution_case, delta_rule_case, norm_case
from harness.ranks import run_ranks
from slimecp import ops
from tests.gpu.sizes import ATTENTION, DEVICE, DIM, KEY_HEADS, LENGTHS, ON_GPU, START_METHOD, TOLERANCES, VALUE_HEADS

MAKERS = {
    "delta_rule": lambda: delta_rule_case(LENGTHS, KEY_HEADS, VALUE_HEADS, DIM, DIM, log_decay=-1e-3),
    "convolution": lambda: convolution_case(LENGTHS, (2 * KEY_HEADS + VALUE_HEADS) * DIM),
    "norm": lambda: norm_case(LENGTHS, VALUE_HEADS, DIM),
    "attention": lambda: attention_case(LENGTHS, **ATTENTION),
}
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
FLA = pytest.param("fla", marks=pytest.mark.skipif(not ON_GPU or not find_spec("fla"), reason="needs a GPU and FLA"))


@functools.cache
def case_of(name, dtype=torch.bfloat16):
    return MAKERS[name]().to(dtype, DEVICE)


def check(case, results, record_property, label="error"):
    record_property(label, f"{max(case.errors(results).values()):.1e}")
    case.check(results, TOLERANCES[case.d_out.dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=["bf16", "fp32"])
@pytest.mark.parametrize("name", MAKERS)
def test_parity(name, dtype, record_property):
    case = case_of(name, dtype)
    check(case, case.run("triton"), record_property)


@pytest.mark.parametrize("backend", ["triton", FLA])
def test_start_up_check(backend):
    ops.check_backend(backend, KEY_HEADS, VALUE_HEADS, DIM, DIM, 4, torch.bfloat16, DEVICE)


@needs_gpu
@pytest.mark.parametrize("shape", [(16, 48, 128, 128), (2, 4, 48, 80)], ids=["16/48 heads", "odd sizes"])
def test_other_head_shapes(shape):
    ops.check_backend("triton", *shape, 4, torch.bfloat16, DEVICE)


def run_all(backend):
    results = {name: case_of(name).run(backend, dist.group.WORLD) for name in MAKERS}
    return {name: {key: x.cpu() for key, x in result.items()} for name, result in results.items()}


@pytest.mark.parametrize("backend", ["triton", FLA])
@pytest.mark.parametrize("cp", [2, 4] if ON_GPU else [2])
def test_ranks_sharing_the_card(cp, backend, record_property):
    """Over gloo, because NCCL wants a card per rank."""
    for name, results in run_ranks(cp, run_all, backend, start_method=START_METHOD)[0].items():
        check(case_of(name), results, record_property, name)


@needs_gpu
def test_runs_repeat_bit_for_bit():
    """The kernels use no atomics, so a difference means a race in the compiled code."""
    case = case_of("delta_rule")
    first = case.run("triton")
    for _ in range(20):
        assert all(torch.equal(x, first[name]) for name, x in case.run("triton").items())


@needs_gpu
@pytest.mark.parametrize("name", ["delta_rule", "convolution", "norm"])
def test_no_host_synchronisation(name):
    case = case_of(name)
    inputs = [x.detach().requires_grad_() for x in (*case.tokens.values(), *case.weights.values())]
    torch.cuda.set_sync_debug_mode("error")
    try:
        case.op(*inputs, ops.SequenceLayout(LENGTHS), "triton").backward(case.d_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.grad.isfinite().all() for x in inputs)


@pytest.mark.parametrize("name", ["delta_rule", "convolution", "norm"])
def test_offsets_past_2_to_the_31(name, record_property):
    """The inputs are narrow slices of rows so wide that the later tokens lie beyond a 32-bit offset."""
    case = case_of(name, torch.bfloat16 if ON_GPU else torch.float32)
    tensors = {**case.tokens, "d_out": case.d_out}
    wide = {key: x for key, x in tensors.items() if x.dtype == case.d_out.dtype}
    tokens = sum(LENGTHS)
    rows = case.d_out.new_empty(tokens, 2**31 * 9 // 8 // tokens // 64 * 64)  # a CPU maps only the pages it touches
    column = 0
    for key, x in wide.items():
        tensors[key] = rows[:, column : column + x[0].numel()].view(x.shape).copy_(x)
        column += -(-x[0].numel() // 64) * 64
    assert (tokens - 1) * rows.stride(0) > 2**31
    d_out = tensors.pop("d_out")
    inputs = {key: x.detach().requires_grad_() for key, x in (tensors | case.weights).items()}
    out = case.op(*inputs.values(), ops.SequenceLayout(LENGTHS), "triton")
    grads = torch.autograd.grad(out, list(inputs.values()), d_out)
    check(case, {"out": out.detach(), **dict(zip(inputs, grads, strict=True))}, record_property)
