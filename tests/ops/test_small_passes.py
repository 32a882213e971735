"""The fused passes between the products, against torch's and transformers' own functions in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

from harness.ops.compiler import compiling
from slimecp import ops
from slimecp.ops.kernels import launch
from slimecp.ops.kernels.row_sums import add_rows

EPS = 1e-6
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 8e-3}  # of a tensor's norm


def normed(x, weight, zero_centered):
    return x if weight is None else F.rms_norm(x, weight.shape, weight + zero_centered, EPS)


def stream_norm(normal, tokens, dim=72, adds=True, zero_centered=True):
    def expected(x, weight, update=None):
        total = x + update if adds else x
        return total, normed(total, weight, zero_centered)

    def found(x, weight, update=None, **options):
        return ops.add_rms_norm(x, update, weight, EPS, zero_centered, **options)

    return found, expected, [normal(tokens, 1, dim), normal(dim), *[normal(tokens, 1, dim)] * adds]


def last_norm(normal, tokens, dim=40):
    return partial(ops.rms_norm, eps=EPS), partial(normed, zero_centered=False), [normal(tokens, dim), normal(dim)]


def rotary(normal, tokens, heads=3, dim=24, half=4, norms=True):
    angles = normal(tokens, 1, half).float()
    cos, sin = 1.2 * angles.cos(), 1.2 * angles.sin()  # YaRN scales both

    def expected(x, weight=None):
        tables = (each.double().squeeze(1).repeat(1, 2) for each in (cos, sin))
        return apply_rotary_pos_emb(*[normed(x, weight, True)] * 2, *tables)[0]

    def found(x, weight=None, **options):
        return ops.norm_and_rotate(x, weight, cos, sin, EPS, True, **options)

    return found, expected, [beside_a_gate(normal, tokens, heads, dim), *[normal(dim)] * norms]


def rotary_within(normal, tokens, start, neighbours, norms):
    """Eight of 24 channels turn, as complex numbers do."""
    turns = torch.polar(torch.ones(()).to(angles := normal(tokens, 1, 4).float()), angles)
    real = start + torch.arange(4) * (1 + neighbours)
    imaginary = real + (1 if neighbours else 4)

    def expected(x, weight=None):
        x = normed(x, weight, False).clone()
        turned = torch.complex(x[..., real], x[..., imaginary]) * turns
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    def found(x, weight=None, **options):
        return ops.norm_and_rotate(
            x, weight, turns.real, turns.imag, EPS, start=start, neighbours=neighbours, **options
        )

    return found, expected, [beside_a_gate(normal, tokens, 3, 24), *[normal(24)] * norms]


def swiglu(normal, tokens, dim=300, scaled=False):
    def expected(x, scale=None):
        return F.silu(x[:, :dim]) * x[:, dim:] * (scale[:, None] if scaled else 1)

    return ops.swiglu, expected, [normal(tokens, 2 * dim), *[normal(tokens).float()] * scaled]


def sigmoid_gate(normal, tokens, heads=3, dim=24):
    inputs = [normal(tokens, heads, dim), beside_a_gate(normal, tokens, heads, dim)]
    return ops.sigmoid_gate, lambda x, gate: x * gate.sigmoid(), inputs


def delta_gates(normal, tokens, heads=12):
    def expected(b, a, log_rates, step_bias):
        return -log_rates.exp() * F.softplus(a + step_bias), b.sigmoid()

    _, b, a = normal(tokens, 16 + 2 * heads).split([16, heads, heads], 1)
    return ops.delta_gates, expected, [b, a, normal(heads).float(), normal(heads)]


def beside_a_gate(normal, tokens, heads, dim):
    """As a gated attention's projection holds its queries."""
    return normal(tokens, 2 * heads + 2, dim)[:, : 2 * heads : 2]


CASES = {
    "sum and norm": stream_norm,
    "first norm": partial(stream_norm, adds=False, zero_centered=False),
    "last norm": last_norm,
    "norm and rotary": rotary,
    "whole rotary": partial(rotary, half=12, norms=False),
    "last neighbours' rotary": partial(rotary_within, start=16, neighbours=True, norms=False),
    "norm and inner rotary": partial(rotary_within, start=6, neighbours=False, norms=True),
    "swiglu": swiglu,
    "experts' swiglu": partial(swiglu, scaled=True),
    "sigmoid gate": sigmoid_gate,
    "delta gates": delta_gates,
}


def source(dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def results(function, inputs):
    """The outputs, and the inputs' gradients."""
    leaves, normal = [x.detach().requires_grad_() for x in inputs], source(torch.bfloat16)
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    d_outputs = [torch.empty_like(out) if out.is_meta else normal(*out.shape).to(out) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, d_outputs)]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_float64(case, backend, dtype, monkeypatch):
    monkeypatch.setattr(launch, "H100", launch.Card(90, 1))
    monkeypatch.setattr(launch, "_RESIDENT_WARPS", 8)  # two programs, which take turns over the tiles
    found, expected, inputs = CASES[case](source(dtype), tokens=77)
    wanted = results(expected, [x.double() for x in inputs])
    for number, (ours, theirs) in enumerate(zip(results(partial(found, backend=backend), inputs), wanted, strict=True)):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= TOLERANCES[dtype] * theirs.norm(), number


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_slow_and_fast_heads_keep_their_digits(backend):
    a, zeros = torch.tensor([[-60.0, -18, -9, -0.1, 0, 15, 95]]), torch.zeros(7)
    log_decay, _ = ops.delta_gates(a, a, zeros, zeros, backend)
    torch.testing.assert_close(log_decay.double(), -a.double().exp().log1p(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_experts_that_get_no_rows(backend):
    found = results(partial(ops.swiglu, backend=backend), [torch.empty(0, 32), torch.empty(0)])
    assert [x.shape for x in found] == [(0, 16), (0, 32), (0,)]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_weights_gradient_adds_to_megatrons_buffer(backend):
    found, expected, (x, weight) = last_norm(source(torch.bfloat16), tokens=9)
    weight.requires_grad_().main_grad = torch.ones(len(weight))
    found(x, weight, backend=backend).sum().backward()
    assert weight.grad is None
    torch.testing.assert_close(
        weight.main_grad.double(), 1 + expected(x.double(), torch.ones(40).double()).sum(0), rtol=1e-5, atol=1e-5
    )


def test_partial_sums_beyond_one_tile():
    rows, total = source(torch.float32)(300, 70), torch.ones(70)
    add_rows(total, rows)
    torch.testing.assert_close(total.double(), 1 + rows.double().sum(0), rtol=0, atol=2e-5)


@pytest.mark.parametrize("case", ["sum and norm", "norm and rotary", "experts' swiglu", "sigmoid gate", "delta gates"])
def test_shapes_that_do_not_fit_are_refused(case):
    found, _, (*inputs, last) = CASES[case](source(torch.float32), tokens=4)
    with pytest.raises(ValueError, match="expected"):
        found(*inputs, last[..., :1])


@pytest.mark.parametrize("card", [80, 90, 100])
def test_the_27bs_passes_compile_once_for_any_length_and_spill_nothing(card):
    cases = [
        partial(stream_norm, dim=5120),
        partial(stream_norm, dim=5120, adds=False),
        partial(rotary, heads=6, dim=256, half=32),
        partial(swiglu, dim=4352),
        partial(swiglu, dim=512, scaled=True),
        partial(sigmoid_gate, heads=6, dim=256),
        delta_gates,
    ]

    def normal(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    def compiled(tokens):
        with compiling(card) as launches:
            for found, _, inputs in (case(normal, tokens) for case in cases):
                results(partial(found, backend="triton"), inputs)
        return launches

    full = compiled(16384)
    if card == 90:
        assert {x.binary.hash for x in compiled(1) + compiled(77)} == {x.binary.hash for x in full}
    for x in full:
        assert x.stack_bytes == 0, x
        assert x.name.startswith("delta") or "ld.global.b16" not in x.binary.asm["ptx"], x
