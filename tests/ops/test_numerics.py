"""Extreme inputs, and the isolation of samples from each other."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from harness.ops.cases import attention_case, convolution_case, delta_rule_case
from harness.ranks import run_ranks
from slimecp.ops import SequenceLayout, gated_delta_rule

BACKENDS = ["torch", "triton"]


@pytest.mark.parametrize("log_decay", [0.0, -1e-4, -20.0, -100.0, -torch.inf])
@pytest.mark.parametrize("backend", BACKENDS)
def test_extreme_decay_with_a_partial_chunk_and_zero_keys(backend, log_decay):
    case = delta_rule_case([75], 1, 1)
    case.tokens["g"].fill_(log_decay)
    case.tokens["k"][[0, 30, 74]] = case.tokens["q"][5] = 0
    case.tokens["beta"][[3, 64]], case.tokens["beta"][[4, 63]] = 0, 1
    case.check(case.run(backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_slow_tokens_after_fast_ones(backend):
    case = delta_rule_case([128], 1, 1)
    case.tokens["g"][:30] = -100
    case.check(case.run(backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fast_heads_small_decay_gradient_is_not_rounding_noise(backend):
    case = delta_rule_case([100], 1, 1, log_decay=-12.0)
    case.tokens["g"].clamp_(max=-10)
    assert case.expected["g"].abs().max() < 1e-4
    case.check(case.run(backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_token_repeated(backend):
    """Equal keys at full strength make the triangular system as hard as it gets."""
    case = delta_rule_case([128], 1, 1, log_decay=-1e-4)
    case.tokens["k"][:] = case.tokens["k"][0].clone()
    case.tokens["beta"].fill_(0.95)
    case.check(case.run(backend))
    # In 16 bits the gradient of g is mostly cancellation here, in any chunked form. The inverse shows in the output.
    half = case.to(torch.float16)
    assert half.errors(half.run(backend))["out"] < 1e-2


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sample_is_untouched_by_its_neighbours_and_the_padding(backend):
    def run(case):
        group = dist.group.WORLD
        poisoned = {name: x.clone() for name, x in case.tokens.items()}
        for x in poisoned.values():
            x[:21] = torch.nan
        d_out = case.d_out.clone()
        d_out[:21] = 0
        clean = replace(case, d_out=d_out).run(backend, group)
        return clean, replace(case, tokens=poisoned).run(backend, group, padding=torch.nan)

    cases = [delta_rule_case([21, 54], 1, 1), convolution_case([21, 54]), attention_case([21, 54])]
    for case, (clean, poisoned) in zip(cases, run_ranks(2, lambda: list(map(run, cases)))[0], strict=True):
        for name in ("out", *case.tokens):
            assert torch.equal(clean[name][21:], poisoned[name][21:]), name
        assert not any(clean[name][:21].any() for name in case.tokens)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_broadcast_gradient_and_a_second_backward(backend):
    case = delta_rule_case([40], 1, 1)
    case.d_out.fill_(1)

    def run():
        layout = SequenceLayout(case.lengths, dist.group.WORLD)
        inputs = [layout.shard(x).requires_grad_() for x in case.tokens.values()]
        loss = gated_delta_rule(*inputs, layout, backend).sum()
        return [[layout.gather(x) for x in torch.autograd.grad(loss, inputs, retain_graph=True)] for _ in range(2)]

    for grads in run_ranks(2, run)[0]:
        case.check({"out": case.expected["out"], **dict(zip(case.tokens, grads, strict=True))})
