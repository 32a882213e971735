"""The way to the experts and back, and the grouped product, against plain loops in float64."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch._dynamo  # a dispatch mode imports it, and forked ranks would each do so again
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import slimecp.trainer  # noqa: F401  (makes Megatron importable without a GPU)
from harness.ranks import run_ranks
from slimecp.models.dispatch import Route
from slimecp.models.experts import GroupedExperts

EXPERTS, HIDDEN, SIZE, TOKENS = 6, 16, 8, 11
CONFIG = SimpleNamespace(hidden_size=HIDDEN, moe_ffn_hidden_size=SIZE, params_dtype=torch.float32, gdn_backend="torch")


class WithoutAtomics(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not any(name in str(operator) for name in ("index_add", "scatter_add", "index_put", "scatter_reduce"))
        return operator(*args, **(kwargs or {}))


def as_on_a_gpu(left, right, offs, product=F.grouped_mm):
    """It takes no empty matrix, and may leave the result of an empty group unwritten."""
    assert left.numel()
    out = product(left, right, offs=offs)
    return (
        out.index_fill(0, (offs.diff(prepend=offs.new_zeros(1)) == 0).nonzero()[:, 0], torch.nan)
        if out.ndim == 3
        else out
    )


def problem(ranks, used):
    torch.manual_seed(0)
    choice = torch.rand(ranks, TOKENS, used).topk(2).indices
    shapes = (ranks, TOKENS, HIDDEN), (ranks, TOKENS, 2), (EXPERTS, 2 * SIZE, HIDDEN), (EXPERTS, HIDDEN, SIZE)
    return choice, torch.randn(ranks, TOKENS, HIDDEN), [torch.randn(shape) for shape in shapes]


def on_rank(choice, upstream, tensors):
    rank, local = dist.get_rank(), EXPERTS // dist.get_world_size()
    tokens, weights = (tensor[rank].clone().requires_grad_() for tensor in tensors[:2])
    experts = GroupedExperts(local, CONFIG)
    for parameter, whole in zip(experts.parameters(), tensors[2:], strict=True):
        parameter.data.copy_(whole[rank * local :][:local])
    with WithoutAtomics(), mock.patch.object(F, "grouped_mm", as_on_a_gpu):
        route = Route.of(choice[rank], EXPERTS, dist.group.WORLD)
        rows, row_weights = route.dispatch(tokens, weights)
        out = route.combine(experts(rows, route.counts, row_weights)[0])
        d_tokens, d_weights, *others = torch.autograd.grad(
            out, [tokens, weights, *experts.parameters()], upstream[rank]
        )
    return out.detach()[None], d_tokens[None], d_weights[None], *others


@pytest.mark.parametrize(("ranks", "used"), [(1, 6), (1, 4), (3, 6), (3, 3)])
def test_experts_match_a_loop_even_if_an_expert_or_a_rank_gets_no_token(ranks, used):
    choice, upstream, tensors = problem(ranks, used)
    tokens, weights, gate_up, down = leaves = [tensor.double().requires_grad_() for tensor in tensors]
    gate, up = torch.einsum("rth,rtkih->rtki", tokens, gate_up[choice]).chunk(2, -1)
    out = torch.einsum("rtki,rtkhi,rtk->rth", F.silu(gate) * up, down[choice], weights)
    expected = out, *torch.autograd.grad(out, leaves, upstream.double())
    results = run_ranks(ranks, on_rank, choice, upstream, tensors)
    for parts, wanted in zip(zip(*results, strict=True), expected, strict=True):
        torch.testing.assert_close(torch.cat(parts).double(), wanted, rtol=1e-4, atol=1e-4)


def test_results_are_summed_in_float32():
    def combined():
        rows = torch.tensor([256.0] + [1.0] * 8, dtype=torch.bfloat16)[:, None].expand(9, 4)
        return Route.of(torch.arange(9)[None], 9, dist.group.WORLD).combine(rows).tolist()

    assert run_ranks(1, combined) == [[[264.0] * 4]]  # in bfloat16, 256 + 1 is 256
