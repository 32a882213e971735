"""The fused head against a float64 softmax."""

import pytest
import torch

from slimecp.losses.head import Head
from slimecp.ops.backend import relative_error
from slimecp.planner.pieces import HEAD_TILES
from tests.gpu.sizes import DEVICE, ON_GPU

# More than a tile each way, and an odd vocabulary, whose last tile cannot be read in wide loads.
TOKENS, VOCABULARY, HIDDEN, TILE = (8300, 20_011, 256, HEAD_TILES["cuda"]) if ON_GPU else (20, 75, 16, (16, 32))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)], ids=["bf16", "fp32"])
def test_the_fused_head(dtype, tolerance, record_property):
    generator = torch.Generator().manual_seed(0)
    shapes = (TOKENS, HIDDEN), (VOCABULARY + 37, HIDDEN), (2, TOKENS)
    hidden, weight, upstream = (torch.randn(shape, generator=generator).to(DEVICE) for shape in shapes)
    hidden, weight = hidden.to(dtype).requires_grad_(), (weight * HIDDEN**-0.5).to(dtype).requires_grad_()
    targets = torch.randint(VOCABULARY, (TOKENS,), generator=generator).to(DEVICE)
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    scores = torch.stack(Head(weight, VOCABULARY, 0.7, TILE, backend="triton").score(hidden, targets))
    scores.backward(upstream)

    exact = [x.detach().double().requires_grad_() for x in (hidden, weight)]
    log_p = (exact[0] @ exact[1][:VOCABULARY].T / 0.7).log_softmax(1)
    expected = torch.stack([log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)])
    expected.backward(upstream.double())
    found = [*scores.detach(), hidden.grad, weight.main_grad]
    errors = [*map(relative_error, found, [*expected.detach(), *(x.grad for x in exact)])]
    record_property("error", f"{max(errors):.1e}")
    assert all(error < tolerance for error in errors), errors
