"""Choosing and checking back ends, and refusing bad input."""

import ast
import importlib.metadata
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from harness.ops.bounds import checking_bounds
from harness.ops.cases import attention_case
from harness.ranks import run_ranks
from slimecp import ops
from slimecp.ops import attention
from slimecp.ops.attention import choice, flash_attn_kernels, torch_kernels
from slimecp.ops.attention.window import block_windows
from slimecp.ops.delta_rule.triton_scan import TritonScan
from slimecp.ops.kernels import gates

SHAPES = 2, 2, 16, 24, 4


def test_resolve_backend():
    assert [ops.resolve_backend("auto", device) for device in ("cpu", "cuda:1")] == ["torch", "triton"]
    with pytest.raises(ValueError, match="unknown back end 'cuda'"):
        ops.resolve_backend("cuda", "cpu")
    with pytest.raises(RuntimeError, match="needs a GPU"):
        ops.resolve_backend("fla", "cpu")


def test_the_self_check_passes_and_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    with torch.no_grad():
        ops.check_backend("triton", *SHAPES, torch.bfloat16, "cpu", cp_size=1)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_the_self_check_names_a_wrong_gradient(monkeypatch, factor):
    gradients = TritonScan.gradients

    def wrong(*args):
        grads = gradients(*args)
        return grads._replace(k=grads.k * factor)

    monkeypatch.setattr(TritonScan, "gradients", wrong)
    with pytest.raises(
        RuntimeError, match=r"delta rule .* differs .*: the gradient of k by [^,]*, where .*--gdn-backend"
    ):
        ops.check_backend("triton", *SHAPES, torch.bfloat16, "cpu")


def test_the_self_check_notices_a_fault_that_only_context_parallelism_meets(monkeypatch):
    def wrong(scan, summaries, merges, reverse):
        merge(scan, summaries, merges, reverse=reverse)
        if reverse:
            summaries[: scan.plan.shared_slots] *= 0.5

    merge = TritonScan._merge
    monkeypatch.setattr(TritonScan, "_merge", wrong)
    with pytest.raises(RuntimeError, match=r"delta rule .* under context parallelism .* differs .*: the gradient of k"):
        ops.check_backend("triton", *SHAPES, torch.bfloat16, "cpu")


def test_the_self_checks_kernels_stay_inside_their_tensors():
    with checking_bounds():
        ops.check_backend("triton", 2, 4, 24, 8, 4, torch.float32, "cpu", cp_size=2)
        ops.check_retention_backend("triton", 2, 6, 20, torch.float32, "cpu", cp_size=2)
        with pytest.raises(Exception, match="outside the kernel's tensors"):
            gates.gate_fwd(torch.zeros(8, 2, 16)[:4], torch.zeros(8, 2, 16)[:5])


def test_the_self_check_names_a_head_size_that_the_kernels_refuse():
    with pytest.raises(RuntimeError, match=r"does not run: .* heads of up to 128"):
        ops.check_backend("triton", 1, 1, 256, 16, 4, torch.float32, "cpu")


def test_bad_shapes_are_named():
    layout, x, gates = ops.SequenceLayout([4]), torch.zeros(4, 2, 16), torch.zeros(4, 2)
    for message, call in {
        "got q .* g \\[4, 1\\]": lambda: ops.gated_delta_rule(x, x, x, gates[:, :1], gates, layout),
        "1 value heads .* 2 key heads": lambda: ops.gated_delta_rule(x, x, x[:, :1], *[gates[:, :1]] * 2, layout),
        "share a dtype": lambda: ops.gated_delta_rule(x.half(), x, x, gates, gates, layout),
        "x has 3 tokens, but this rank holds 4": lambda: ops.causal_conv1d(gates[:3], torch.zeros(2, 4), layout),
        "weight \\[C, W\\]": lambda: ops.causal_conv1d(gates, torch.zeros(2, 1, 4), layout),
        "1 query heads": lambda: ops.causal_attention(x[:, :1], x, x, layout),
        "weight \\[D\\]": lambda: ops.gated_rms_norm(x, x, torch.zeros(32), 1e-6),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_importing_the_ops_stays_light():
    code = (
        "import sys, slimecp.ops; print(*{'megatron', 'transformers', 'fla', 'slimecp.ops.kernels'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_attention_candidates_follow_the_card():
    def names(*args):
        return [kernel.__name__ for kernel in choice.candidates(*args)]

    assert names(8, torch.bfloat16, 256) == names(10, torch.bfloat16, 160) == ["FlashAttention2", "CudaFlash"]
    assert names(9, torch.bfloat16, 256)[:2] == ["FlashAttention3", "FlashAttention4"]
    assert names(10, torch.float16, 256)[0] == "FlashAttention4"
    assert names(9, torch.float32, 128) == names(9, torch.bfloat16, 20) == []


def test_missing_broken_and_wrong_attention_kernels_are_passed_over(caplog):
    class Broken(torch_kernels.CpuFlash):
        def backward(self, *args):
            raise AssertionError("head size not supported")

    class Wrong(torch_kernels.CpuFlash):
        def backward(self, *args):
            return tuple(2 * grad for grad in super().backward(*args))

    def first(*kernels):
        return type(choice.first_working(list(kernels), torch.device("cpu"), torch.bfloat16, 4, 2, 16))

    with caplog.at_level(logging.WARNING):
        assert (
            first(flash_attn_kernels.FlashAttention3, Broken, Wrong, torch_kernels.CpuFlash) is torch_kernels.CpuFlash
        )
    assert [message.split()[0] for message in caplog.messages] == ["Broken", "Wrong"]
    assert first(Wrong) is torch_kernels.CudaEfficient


def test_the_gpus_fp32_attention_is_right_around_a_stand_in_for_its_kernel(monkeypatch):
    """The CPU's kernel stands in, given what the real one insists on."""
    aten = torch.ops.aten

    def forward(q, k, v, bias, wants_log_sum, dropout, causal, scale):
        assert q.shape[1] == k.shape[1] and q.shape[3] % 8 == 0
        out, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, dropout, causal, scale=scale)
        return out, torch.nn.functional.pad(log_sum, (0, -q.shape[2] % 32)), None, None

    def backward(d_out, q, k, v, bias, out, log_sum, seed, offset, dropout, wanted, causal, scale):
        assert log_sum.shape[2] % 32 == 0
        tensors = d_out, q, k, v, out, log_sum[..., : q.shape[2]]
        return *aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, dropout, causal, scale=scale), None

    name = "_scaled_dot_product_efficient_attention"
    monkeypatch.setattr(torch_kernels, "aten", SimpleNamespace(**{name: forward, f"{name}_backward": backward}))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(attention, "choose_kernel", lambda q, k: torch_kernels.CudaEfficient())
    case = attention_case([5, 70, 9], dim=20, scale=0.3)
    case.check(run_ranks(2, lambda: case.run("torch", dist.group.WORLD))[0])


def gpu_call_shapes(kernel):
    [window] = block_windows(ops.SequenceLayout([5, 7]), torch.device("meta"))
    q, k = (torch.empty(12, heads, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    out, log_sum = kernel.forward(q, k, k, window)
    return [x.shape[1] for x in (out, *kernel.backward(out, q, k, k, out, log_sum, window))]


@pytest.mark.parametrize("kernel", [torch_kernels.CudaFlash, torch_kernels.CudaEfficient])
def test_torchs_gpu_operators_accept_our_calls(kernel):
    assert gpu_call_shapes(kernel()) == [4, 4, 2, 2]


def test_the_pinned_flash_attn_4_has_the_arguments_we_pass(monkeypatch):
    """Read from its source, because importing it needs a GPU driver."""
    source = importlib.metadata.distribution("flash-attn-4").locate_file("flash_attn/cute/interface.py").read_text()
    parameters = {
        f.name: [a.arg for a in f.args.args] for f in ast.parse(source).body if isinstance(f, ast.FunctionDef)
    }

    def stand_in(name, positional, results):
        def call(*args, **kwargs):
            assert parameters[name][: len(args)] == positional.split()
            assert set(kwargs) <= set(parameters[name])
            return args[:results]

        return call

    api = SimpleNamespace(
        flash_attn_varlen_func=stand_in("flash_attn_varlen_func", "q k v", 2),
        _flash_attn_bwd=stand_in("_flash_attn_bwd", "q k v out dout lse softmax_scale", 3),
    )
    monkeypatch.setattr(flash_attn_kernels, "import_module", lambda name: api)
    assert gpu_call_shapes(flash_attn_kernels.FlashAttention4()) == [4, 4, 2, 2]
