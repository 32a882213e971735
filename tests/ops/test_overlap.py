"""Every exchange starts before, and is awaited after, the work that hides it. The results are checked too."""

import pytest
import torch.distributed as dist

from harness.ops.cases import attention_case, convolution_case, delta_rule_case, retention_case
from harness.overlap import tracing_overlap
from harness.ranks import run_ranks
from slimecp.ops import SequenceLayout
from slimecp.ops.replay import Tape

FLASH = "_scaled_dot_product_flash_attention_for_cpu"
GATHER, SCATTER = "_allgather_base_", "_reduce_scatter_base_"
HIDDEN = [
    (attention_case, "torch", [(GATHER, FLASH), (GATHER, f"{FLASH}_backward"), (SCATTER, f"{FLASH}_backward")]),
    (convolution_case, "torch", [(GATHER, "silu_"), (SCATTER, "silu_backward")]),
    (convolution_case, "triton", [(GATHER, "conv_fwd_kernel"), (SCATTER, "conv_bwd_kernel")]),
    (delta_rule_case, "torch", [(GATHER, "linalg_solve_triangular")] * 2),
    (delta_rule_case, "triton", [(GATHER, "prepare_kernel"), (GATHER, "scan_fwd_kernel")]),
]


def test_exchanges_are_hidden_and_results_are_right():
    cases = [make([9, 70]) for make, _, _ in HIDDEN]

    def run():
        traces = []
        for case, (_, backend, _) in zip(cases, HIDDEN, strict=True):
            with tracing_overlap() as exchanges:
                case.check(case.run(backend, dist.group.WORLD))
            traces.append(exchanges)
        return traces

    for traces in run_ranks(2, run):
        for exchanges, (_, _, expected) in zip(traces, HIDDEN, strict=True):
            assert all(exchange.awaited for exchange in exchanges)
            for exchange, (name, work) in zip(exchanges, expected, strict=False):
                assert exchange.name == name and work in exchange.hidden_behind, exchange
            # The rest are the test's own, which block.
            assert not any(exchange.hidden_behind for exchange in exchanges[len(expected) :])


@pytest.mark.parametrize(
    ("make", "name"),
    [(attention_case, "attention"), (convolution_case, "halo"), (delta_rule_case, "scan"), (retention_case, "scan")],
)
def test_a_replay_exchanges_nothing_that_was_kept(make, name):
    case = make([9, 70])

    def run():
        layout, tape, passes = SequenceLayout(case.lengths, dist.group.WORLD), Tape([name]), []
        for _ in range(2):
            with tape.running(), tracing_overlap() as exchanges:
                out = case.op(*map(layout.shard, case.tokens.values()), *case.weights.values(), layout, "torch")
            passes.append((len(exchanges), out.tolist()))
        return passes

    for (first, out), (second, replayed) in run_ranks(2, run):
        assert (first, second) == (1, 0) and out == replayed
