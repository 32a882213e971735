import math
from collections import Counter
from itertools import product

import pytest
import torch
import torch.distributed as dist

from harness.ops.meters import Dispatches
from harness.ranks import run_ranks
from slimecp.losses.head import Head
from slimecp.ops.kernels import head as kernels

VOCAB, PADDED = 21, 48  # with three ranks, the last holds only padding
backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def inputs(tokens):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, upstream = (
        torch.randn(shape, generator=generator) for shape in [(tokens, 8), (PADDED, 8), (2, tokens)]
    )
    return hidden, weight * 8**-0.5, torch.randint(VOCAB, (tokens,), generator=generator), upstream


def full_softmax(logits, targets):
    log_softmax = logits.log_softmax(1)
    return torch.stack([log_softmax.gather(1, targets[:, None])[:, 0], -(log_softmax.exp() * log_softmax).sum(1)])


def run_head(tokens, temperature, used, backend):
    hidden, weight, targets, upstream = inputs(tokens)
    hidden.requires_grad_()
    weight = weight.chunk(dist.get_world_size())[dist.get_rank()].clone().requires_grad_()
    outputs = Head(weight, VOCAB, temperature, (4, 5), dist.group.WORLD, backend).score(hidden, targets)
    sum((outputs[index] * upstream[index]).sum() for index in used).backward()
    return torch.stack(outputs).detach(), hidden.grad, weight.grad


@pytest.mark.parametrize(
    ("ranks", "tokens", "temperature", "used"),
    [(1, 11, 1.0, [0]), (1, 11, 0.7, [1]), (3, 11, 0.7, [0, 1]), (2, 0, 1.0, [0, 1])],
)
@backends
def test_matches_a_full_softmax_in_float64(ranks, tokens, temperature, used, backend):
    hidden, weight, targets, upstream = inputs(tokens)
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    expected = full_softmax(hidden @ weight[:VOCAB].T / temperature, targets)
    (expected * upstream)[used].sum().backward()

    outputs, d_hidden, d_weight = zip(*run_ranks(ranks, run_head, tokens, temperature, used, backend), strict=True)
    for output in outputs:
        torch.testing.assert_close(output, expected.float())
    torch.testing.assert_close(sum(d_hidden), hidden.grad.float())
    torch.testing.assert_close(torch.cat(d_weight), weight.grad.float())


@pytest.mark.parametrize(
    ("tile", "backend"), [*product([(1, 1), (4, 7), (5, 8), (64, 64)], ["torch"]), ((64, 19), "triton")]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_tile_takes_logits_far_beyond_the_range_of_exp(monkeypatch, tile, backend, dtype):
    monkeypatch.setattr(kernels, "_shape", lambda product: {"ROWS": 4, "COLUMNS": 8})  # several steps, as on a GPU
    hidden, weight, targets, upstream = inputs(11)
    # Small whole numbers, so that the products are exact in bfloat16 too.
    hidden, weight = (3 * hidden).round().clamp(-4, 4), (8 * weight).round().clamp(-4, 4)
    results = []
    for precision in (dtype, torch.float64):
        leaves = [tensor.to(precision, copy=True).requires_grad_() for tensor in (hidden, weight)]
        if precision == dtype:
            outputs = torch.stack(Head(leaves[1], VOCAB, 0.5, tile, backend=backend).score(leaves[0], targets))
        else:
            logits = leaves[0] @ leaves[1][:VOCAB].T / 0.5
            assert logits.max().float().exp().isinf()
            outputs = full_softmax(logits, targets)
        results.append([outputs, *torch.autograd.grad((outputs * upstream).sum(), leaves)])

    (outputs, *gradients), (expected, *expected_gradients) = results
    torch.testing.assert_close(outputs, expected.float(), rtol=1e-6, atol=2e-5)  # float32 steps by 1.5e-5 at 128
    for gradient, wanted in zip(gradients, expected_gradients, strict=True):
        assert (gradient - wanted).norm() <= max(torch.finfo(dtype).eps, 1e-5) * wanted.norm()


@backends
def test_a_tied_weight_gets_both_gradients_and_a_frozen_one_gets_none(backend):
    _, weight, targets, _ = inputs(11)
    tokens, plain, tied = targets.roll(1), weight.clone().requires_grad_(), weight.clone().requires_grad_()
    full_softmax(plain[tokens] @ plain[:VOCAB].T, targets)[0].sum().backward()
    tied.main_grad = torch.ones_like(weight)
    Head(tied, VOCAB, 1.0, (8, 16), backend=backend).score(tied[tokens], targets)[0].sum().backward()
    torch.testing.assert_close(tied.main_grad + tied.grad, plain.grad + 1)

    hidden = weight[tokens].requires_grad_()
    with Dispatches() as meter:
        Head(weight, VOCAB, 1.0, (8, 16), backend=backend).score(hidden, targets)[0].sum().backward()
    torch.testing.assert_close(torch.zeros_like(weight).index_add_(0, tokens, hidden.grad), tied.grad)
    assert meter.largest < weight.nbytes


def test_only_products_touch_the_fused_heads_tiles():
    hidden, weight = (torch.empty(n, 64, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (600, 900))
    targets = torch.empty(600, dtype=torch.int64, device="meta")
    with Dispatches() as meter:
        sum(Head(weight, 900, 0.7, (300, 450), backend="triton").score(hidden, targets)).sum().backward()
    assert Counter(name for name, shape in meter.computed if math.prod(shape) >= 300 * 450) == {"mm": 8, "addmm": 8}
