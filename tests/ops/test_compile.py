"""Every kernel compiles for the cards that users have. Compiled is not run: scripts/gpu-check.sh does that."""

import pytest
import torch

from harness.ops.compiler import (
    MULTIPROCESSORS,
    SHARED_BYTES,
    TENSOR_MEMORY_COLUMNS,
    compiling,
    one_rank_of,
    run_layer_ops,
)
from slimecp.losses.head import Head
from slimecp.ops import SequenceLayout
from slimecp.planner.pieces import HEAD_TILES

TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
MAX_SPILLED_BYTES = {80: 768, 90: 0, 100: 256}


@pytest.mark.parametrize("card", [90, *(pytest.param(card, marks=pytest.mark.slow) for card in (80, 100))])
def test_the_reference_layer_compiles_and_fits(card):
    with one_rank_of(8, rank=3) as group, compiling(card) as launches:
        run_layer_ops(SequenceLayout([131072], group))
    kernels = "conv_fwd conv_bwd norm_fwd norm_bwd prepare scan_fwd scan_bwd merge gradients"
    assert {x.name for x in launches} == {f"{name}_kernel" for name in kernels.split()}
    few = [x.name for x in launches if x.programs < 0.85 * MULTIPROCESSORS[card]]
    assert few == ["conv_fwd_kernel", "conv_bwd_kernel"]  # on the six tokens of the seams
    for x in launches:
        assert x.shared_bytes <= SHARED_BYTES[card], x
        assert x.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, x
        assert x.stack_bytes <= MAX_SPILLED_BYTES[card], x
        assert x.scalar_products == 0, x
        if x.products:  # a merge's tiles are too small for the newer instructions
            assert ("mma.sync" if x.name == "merge_kernel" else TENSOR_CORES[card]) in x.binary.asm["ptx"], x
        if x.name.startswith(("conv", "norm")):
            assert "ld.global.v4" in x.binary.asm["ptx"], x


def test_no_length_compiles_a_kernel_again():
    def binaries(lengths):
        with one_rank_of(8, rank=3) as group, compiling(90) as launches:
            run_layer_ops(SequenceLayout(lengths, group))
        return {x.binary.hash for x in launches}

    reference = binaries([131072])
    for lengths in ([1], [999, 17], [100_003, 5, 77_777]):
        assert binaries(lengths) <= reference


@pytest.mark.parametrize("card", [80, 90, 100])
def test_the_head_compiles_once_for_any_token_count(card):
    weight = torch.empty(62080, 5120, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with compiling(card) as launches:
        for tokens in (8193, 77):
            hidden = weight.new_empty(tokens, 5120, requires_grad=True)
            head = Head(weight, 8192 + 4736, 0.7, HEAD_TILES["cuda"], backend="triton")
            sum(head.score(hidden, hidden.new_empty(tokens, dtype=torch.int64))).sum().backward()
    distinct = {x.binary.hash: x for x in launches}.values()
    assert [x.name for x in distinct] == ["head_fwd_kernel", "head_bwd_kernel"]
    for x in distinct:
        assert x.stack_bytes == 0 and "ld.global.v4" in x.binary.asm["ptx"], x
