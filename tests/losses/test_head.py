import pytest
import torch
import torch.distributed as dist

from slimecp.losses.head import Head
from tests.support.ranks import run_ranks

VOCAB, PADDED = 21, 48  # with three ranks, the last holds only padding


def inputs(tokens):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, upstream = (
        torch.randn(shape, generator=generator) for shape in [(tokens, 8), (PADDED, 8), (2, tokens)]
    )
    return hidden, weight * 8**-0.5, torch.randint(VOCAB, (tokens,), generator=generator), upstream


def run_head(tokens, temperature, used):
    hidden, weight, targets, upstream = inputs(tokens)
    hidden.requires_grad_()
    weight = weight.chunk(dist.get_world_size())[dist.get_rank()].clone().requires_grad_()
    outputs = Head(weight, VOCAB, temperature, 4, dist.group.WORLD).score(hidden, targets)
    sum((outputs[index] * upstream[index]).sum() for index in used).backward()
    return torch.stack(outputs).detach(), hidden.grad, weight.grad


@pytest.mark.parametrize(
    ("ranks", "tokens", "temperature", "used"),
    [(1, 11, 1.0, [0]), (1, 11, 0.7, [1]), (3, 11, 0.7, [0, 1]), (2, 0, 1.0, [0, 1])],
)
def test_matches_a_full_softmax_in_float64(ranks, tokens, temperature, used):
    hidden, weight, targets, upstream = inputs(tokens)
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    log_softmax = (hidden @ weight[:VOCAB].T / temperature).log_softmax(1)
    expected = torch.stack([log_softmax.gather(1, targets[:, None])[:, 0], -(log_softmax.exp() * log_softmax).sum(1)])
    (expected * upstream)[used].sum().backward()

    outputs, d_hidden, d_weight = zip(*run_ranks(ranks, run_head, tokens, temperature, used), strict=True)
    for output in outputs:
        torch.testing.assert_close(output, expected.float())
    torch.testing.assert_close(sum(d_hidden), hidden.grad.float())
    torch.testing.assert_close(torch.cat(d_weight), weight.grad.float())
