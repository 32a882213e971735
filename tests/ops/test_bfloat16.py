"""The kernels in bfloat16, rounded as on a card, against the float64 definitions of the same rounded inputs.

One rounding errs by at most U of its value, and evenly within that, so by at most U / sqrt(3) in the mean square.
Independent errors add in squares: a result that lies behind n roundings is allowed sqrt(n / 3) U of its norm.
"""

import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from harness.ops.cases import convolution_case, delta_rule_case, norm_case, retention_case
from harness.ranks import run_ranks
from slimecp.ops.delta_rule import triton_scan
from slimecp.ops.kernels.launch import launch

U = 2.0**-8  # bfloat16 has 8 significant bits

# The roundings on the way to each result, counted in the kernels' source. Those to float16 are 8 times smaller.
_ERRORS = ("inverse", "state", "residual", "written")
_D_VALUES = ("inverse", "scores", "d_state", "d_error", "d_read to the state", "d_values to the state")
_OUT, _D_V = len((*_ERRORS, "error", "scores", "out")), len((*_D_VALUES, "d_v"))
_D_K = len((*_ERRORS, "error")) + _D_V + len(("d_qk and d_kk", "result"))  # also serves q, g and beta
DELTA_RULE = {"out": _OUT, "v": _D_V, "q": _D_K, "k": _D_K, "g": _D_K, "beta": _D_K}
RETENTION = dict.fromkeys(("out", "q", "k", "v"), len(("written", "state", "weights", "result")))
NORM = dict.fromkeys(("out", "x", "gate", "weight"), 1)


def convolution_roundings(cp):
    """Beside a seam, x's gradient is a sum of three rounded terms. The weight's is rounded, and summed, by rank."""
    return {"out": 1, "x": 1 if cp == 1 else 5, "weight": 2 * cp - 1}


def check(case, results, roundings):
    for name, expected in case.expected.items():
        error = (results[name] - expected).norm() / expected.norm()
        assert error <= math.sqrt(roundings[name] / 3) * U, (name, case.lengths)


@triton.jit
def _arithmetic(x, y, narrowed, combined, products, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(narrowed + offsets, tl.load(x + offsets))
    b = tl.load(y + offsets)
    tl.store(combined + offsets, tl.where(b < -0.5, -b, b * b + 3))
    tl.store(products + offsets, tl.dot(b, tl.trans(b)))


def test_the_interpreter_rounds_bit_for_bit_as_torch_does():
    x, y = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))
    x[0, :9] = torch.tensor([1 + U, 1 + 3 * U, -1 - U, 2 - U / 2, 3.4e38, 1e-39, -0.0, torch.inf, torch.nan])
    y = y.bfloat16()
    narrowed, combined, products = torch.empty_like(y), torch.empty_like(y), torch.empty_like(x)
    launch(_arithmetic, (1,), x, y, narrowed, combined, products, SIZE=32)
    torch.testing.assert_close(narrowed, x.bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(combined, torch.where(y < -0.5, -y, y * y + 3))
    torch.testing.assert_close(products, y.float() @ y.float().T)


@pytest.mark.parametrize("cp", [1, 2])
def test_results_lie_within_their_roundings(cp):
    lengths = [37, 330, 17]
    cases = [
        (delta_rule_case(lengths, 1, 2, 32, 32), DELTA_RULE),
        (retention_case(lengths), RETENTION),
        (convolution_case(lengths, channels=64), convolution_roundings(cp)),
    ]
    if cp == 1:
        cases.append((norm_case([50], dim=128), NORM))
    if cp == 2:
        cases.append((replace(delta_rule_case([150, 170], 1, 1, 128, 128), shared=[0, 70]), DELTA_RULE))
    cases = [(case.to(torch.bfloat16), roundings) for case, roundings in cases]
    results = run_ranks(cp, lambda: [case.run("triton", dist.group.WORLD) for case, _ in cases])[0]
    for (case, roundings), result in zip(cases, results, strict=True):
        check(case, result, roundings)


def test_errors_do_not_grow_along_a_chain_of_summaries(monkeypatch):
    """Next to nothing is forgotten, so the first token's state reaches the last through 15 links."""
    monkeypatch.setattr(triton_scan, "_MIN_SPAN", 64)
    case = delta_rule_case([1024], 1, 1, 32, 32, log_decay=-1e-4)
    case.tokens["beta"] /= 20
    case = case.to(torch.bfloat16)
    check(case, run_ranks(4, lambda: case.run("triton", dist.group.WORLD))[0], DELTA_RULE)
