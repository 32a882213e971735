"""Latent attention against plain attention over the expanded keys, in float64; and what it holds and sends."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness.ops import definitions
from harness.ops.cases import Case
from harness.ranks import run_ranks
from slimecp.ops import SequenceLayout
from slimecp.ops.attention.latent import latent_attention
from slimecp.ops.attention.torch_kernels import CpuFlash
from tests.ops.test_shared_prefixes import NESTED, PACKS, random_forest

HEADS, RANK, SCALE = 3, 12, 0.2


def latent_case(lengths, shared=(), own=8, common=4, value=6):
    generator, total = torch.Generator().manual_seed(0), sum(lengths)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def definition(q, latent, expansion):
        k, v = (latent[:, :RANK] @ expansion.T).unflatten(1, (HEADS, -1)).split([own, value], 2)
        return definitions.attention(q, torch.cat([k, latent[:, None, RANK:].expand(-1, HEADS, -1)], 2), v, SCALE)

    def op(q, latent, expansion, layout, backend):
        return latent_attention(q, latent, expansion, layout, SCALE)

    tokens = {"q": normal(total, HEADS, own + common), "latent": normal(total, RANK + common)}
    weights = {"expansion": normal(HEADS * (own + value), RANK) / 3}
    return replace(Case(lengths, tokens, normal(total, HEADS, value), definition, op, weights), shared=shared)


@pytest.mark.parametrize("cp", [1, 2, 3, 4])
def test_outputs_and_gradients_match_float64(cp):
    cases = [latent_case(*pack) for pack in (*PACKS, NESTED, *map(random_forest, range(4)))]
    cases += [latent_case([150], value=12), latent_case([1, 90, 0, 7], value=20), latent_case([60, 31], common=0)]
    results = run_ranks(cp, lambda: [case.run("torch", dist.group.WORLD, balanced=cp > 2) for case in cases])
    for case, result in zip(cases, results[-1], strict=True):
        case.check(result)


def test_only_latents_travel_and_a_rank_never_expands_more_keys_than_it_has_tokens():
    def widths_and_keys():
        layout = SequenceLayout([400], dist.group.WORLD)
        shapes = (100, HEADS, 12), (100, RANK + 4), (HEADS * 14, RANK)
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        with (
            mock.patch.object(SequenceLayout, "_start", autospec=True, side_effect=SequenceLayout._start) as sent,
            mock.patch.object(CpuFlash, "forward", autospec=True, side_effect=CpuFlash.forward) as called,
        ):
            latent_attention(*inputs, layout).sum().backward()
        return [call.args[2].shape[1:] for call in sent.mock_calls], [len(call.args[2]) for call in called.mock_calls]

    for widths, keys in run_ranks(4, widths_and_keys):
        assert widths == [(RANK + 4,)] * 3
        assert max(keys) == 100 < sum(keys)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 3, 12), (5, 1, 16), (42, 12)], "expected q"),
        ([(5, 3, 12), (5, 16), (40, 12)], "expected q"),
        ([(5, 3, 12), (5, 10), (42, 12)], "no keys as wide"),
        ([(5, 3, 12), (5, 16), (24, 12)], "no keys as wide"),
        ([(5, 3, 12), (4, 16), (42, 12)], "latent has 4 tokens"),
    ],
)
def test_shapes_that_do_not_fit_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        latent_attention(*map(torch.zeros, shapes), SequenceLayout([5]))
