"""A column- and a row-parallel projection against the unsplit products, and what their exchanges run behind."""

import pytest
import torch
import torch.distributed as dist

import slimecp.trainer  # noqa: F401  (makes Megatron importable without a GPU)

# isort: split
from megatron.core.transformer import TransformerConfig

from harness.overlap import tracing_overlap
from harness.ranks import run_ranks
from slimecp.models.linear import ColumnLinear, RowLinear
from slimecp.ops.products import add_product

RANKS, TOKENS, HIDDEN, INNER = 3, 12, 8, 6


def on_rank(sequence_parallel, x, first, bias, second, upstream):
    rank, split = dist.get_rank(), {"tensor_model_parallel_size": RANKS, "sequence_parallel": sequence_parallel}
    config = TransformerConfig(
        num_layers=1, hidden_size=HIDDEN, num_attention_heads=RANKS, perform_initialization=False, **split
    )
    options = {"config": config, "init_method": None, "tp_group": dist.group.WORLD}
    column, row = ColumnLinear(HIDDEN, INNER, "in", bias=True, **options), RowLinear(INNER, HIDDEN, "out", **options)
    for parameter, whole, axis in ((column.weight, first, 0), (column.bias, bias, 0), (row.weight, second, 1)):
        parameter.data.copy_(whole.chunk(RANKS, axis)[rank])
    for module in (column, row):
        module.weight.main_grad = torch.ones_like(module.weight)
    x, upstream = (each.chunk(RANKS)[rank] if sequence_parallel else each for each in (x, upstream))
    x = x.clone().requires_grad_()
    with tracing_overlap() as exchanges:
        out = row(column(x)[0].tanh())[0]
        out.backward(upstream)
    assert column.weight.grad is row.weight.grad is None
    return exchanges, out.detach(), x.grad, column.weight.main_grad - 1, column.bias.grad, row.weight.main_grad - 1


@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_projections_match_and_hide_their_exchanges(sequence_parallel):
    torch.manual_seed(0)
    shapes = (TOKENS, 1, HIDDEN), (INNER, HIDDEN), (INNER,), (HIDDEN, INNER), (TOKENS, 1, HIDDEN)
    *tensors, upstream = [torch.randn(shape) for shape in shapes]
    x, first, bias, second = leaves = [tensor.double().requires_grad_() for tensor in tensors]
    out = (x @ first.T + bias).tanh() @ second.T
    expected = out, *torch.autograd.grad(out, leaves, upstream.double())

    traces, *results = zip(*run_ranks(RANKS, on_rank, sequence_parallel, *tensors, upstream), strict=True)
    for index, (parts, wanted, axis) in enumerate(zip(results, expected, (0, 0, 0, 0, 1), strict=True)):
        for found in parts if index < 2 and not sequence_parallel else [torch.cat(parts, axis)]:
            torch.testing.assert_close(found.double(), wanted, rtol=1e-4, atol=1e-5)
    # Forward gathers and scatters; backward gathers a gradient, gathers the input again and scatters its gradient.
    behind = [["mm"], ["mm"], ["mm"], ["mm"], ["addmm_"]] if sequence_parallel else [[], ["addmm_"]]
    for exchanges in traces:
        assert [each.hidden_behind for each in exchanges] == behind
        assert all(each.awaited for each in exchanges)


def test_a_gpu_adds_16_bit_products_to_float32_in_one_call():
    """Traced without data: the call is accepted, and no rounded product is made."""
    total, factor = torch.empty(8, 8, device="meta"), torch.empty(8, 8, dtype=torch.bfloat16, device="meta")
    with torch.profiler.profile() as profile:
        add_product(total, factor, factor)
    assert [event.name for event in profile.events() if event.cpu_parent is None] == ["aten::addmm"]
