import pytest
import torch
import torch.distributed as dist

from harness.ranks import run_ranks
from slimecp.losses.head import Head

VOCAB, PADDED = 21, 48  # with three ranks, the last holds only padding


def inputs(tokens):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, upstream = (
        torch.randn(shape, generator=generator) for shape in [(tokens, 8), (PADDED, 8), (2, tokens)]
    )
    return hidden, weight * 8**-0.5, torch.randint(VOCAB, (tokens,), generator=generator), upstream


def full_softmax(logits, targets):
    log_softmax = logits.log_softmax(1)
    return torch.stack([log_softmax.gather(1, targets[:, None])[:, 0], -(log_softmax.exp() * log_softmax).sum(1)])


def run_head(tokens, temperature, used):
    hidden, weight, targets, upstream = inputs(tokens)
    hidden.requires_grad_()
    weight = weight.chunk(dist.get_world_size())[dist.get_rank()].clone().requires_grad_()
    outputs = Head(weight, VOCAB, temperature, (4, 5), dist.group.WORLD).score(hidden, targets)
    sum((outputs[index] * upstream[index]).sum() for index in used).backward()
    return torch.stack(outputs).detach(), hidden.grad, weight.grad


@pytest.mark.parametrize(
    ("ranks", "tokens", "temperature", "used"),
    [(1, 11, 1.0, [0]), (1, 11, 0.7, [1]), (3, 11, 0.7, [0, 1]), (2, 0, 1.0, [0, 1])],
)
def test_matches_a_full_softmax_in_float64(ranks, tokens, temperature, used):
    hidden, weight, targets, upstream = inputs(tokens)
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    expected = full_softmax(hidden @ weight[:VOCAB].T / temperature, targets)
    (expected * upstream)[used].sum().backward()

    outputs, d_hidden, d_weight = zip(*run_ranks(ranks, run_head, tokens, temperature, used), strict=True)
    for output in outputs:
        torch.testing.assert_close(output, expected.float())
    torch.testing.assert_close(sum(d_hidden), hidden.grad.float())
    torch.testing.assert_close(torch.cat(d_weight), weight.grad.float())


@pytest.mark.parametrize("tile", [(1, 1), (4, 7), (5, 8), (64, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_tile_takes_logits_far_beyond_the_range_of_exp(tile, dtype):
    hidden, weight, targets, upstream = inputs(11)
    # Small whole numbers, so that the products are exact in bfloat16 too.
    hidden, weight = (3 * hidden).round().clamp(-4, 4), (8 * weight).round().clamp(-4, 4)
    results = []
    for precision in (dtype, torch.float64):
        leaves = [tensor.to(precision, copy=True).requires_grad_() for tensor in (hidden, weight)]
        if precision == dtype:
            outputs = torch.stack(Head(leaves[1], VOCAB, 0.5, tile).score(leaves[0], targets))
        else:
            logits = leaves[0] @ leaves[1][:VOCAB].T / 0.5
            assert logits.max().float().exp().isinf()
            outputs = full_softmax(logits, targets)
        results.append([outputs, *torch.autograd.grad((outputs * upstream).sum(), leaves)])

    (outputs, *gradients), (expected, *expected_gradients) = results
    torch.testing.assert_close(outputs, expected.float(), rtol=1e-6, atol=2e-5)  # float32 steps by 1.5e-5 at 128
    for gradient, wanted in zip(gradients, expected_gradients, strict=True):
        assert (gradient - wanted).norm() <= max(torch.finfo(dtype).eps, 1e-5) * wanted.norm()
