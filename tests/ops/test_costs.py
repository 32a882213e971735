"""What the ops save, allocate, send and launch."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

from harness.ops.beside_fla import OURS, interpreted_launches
from harness.ops.cases import attention_case, convolution_case, delta_rule_case
from harness.ops.compiler import one_rank_of, run_layer_ops
from harness.ops.fla_stand_in import import_fla, interpreting_fla
from harness.ops.meters import Dispatches, saved_bytes
from harness.ranks import run_ranks
from slimecp import ops
from slimecp.ops import convolution
from slimecp.ops.delta_rule import torch_scan


def trace(lengths, cp, backend, **shape):
    with one_rank_of(cp, rank=cp // 2) as group, Dispatches() as meter, saved_bytes() as saved:
        run_layer_ops(ops.SequenceLayout(lengths, group), backend=backend, **shape)
    return meter, saved.total


@pytest.mark.parametrize(("backend", "tokens", "dim"), [("triton", 131072, 128), ("torch", 4096, 16)])
def test_memory_falls_with_cp(monkeypatch, backend, tokens, dim):
    # The torch back end's working sets have a fixed size, which is large beside this toy.
    monkeypatch.setattr(torch_scan, "_BATCH_ELEMENTS", 1)
    monkeypatch.setattr(convolution, "_SLICE_ELEMENTS", 1)
    device = "meta" if backend == "triton" else "cpu"
    whole, whole_saved = trace([tokens], 1, backend, dim=dim, device=device)
    for cp, factor in [(2, 1.9), (4, 3.7), (8, 7)]:
        meter, saved = trace([tokens], cp, backend, dim=dim, device=device)
        assert saved * factor <= whole_saved
        assert meter.largest * factor <= whole.largest


def test_traffic_ignores_length_and_sample_count_and_states_travel_in_fp32():
    first, *others = (trace(pack, 8, "triton")[0].collectives for pack in ([4096], [2**20], [100] * 50))
    assert others == [first, first]
    summaries = 8 * 2 * 12 * 128 * 256 * 4
    assert [dtype for _, dtype, size in first if size == summaries] == [torch.float32] * 2
    assert len(first) == 4


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_ranks_with_only_padding_issue_the_same_collectives(backend):
    def run():
        with Dispatches() as meter:
            for case in (delta_rule_case([2, 1], 1, 1), convolution_case([2, 1]), attention_case([2, 1])):
                case.run(backend, dist.group.WORLD)
        return meter.collectives

    first, *others = run_ranks(4, run, timeout=60)
    assert first
    assert others == [first] * 3


def test_the_torch_back_end_saves_less_than_twice_its_inputs():
    for lengths in ([1024], [8] * 32):
        inputs = [x.requires_grad_() for x in delta_rule_case(lengths, 4, 12, 128, 128).tokens.values()]
        with saved_bytes() as saved:
            ops.gated_delta_rule(*inputs, ops.SequenceLayout(lengths), "torch")
        assert saved.total < 1.2 * sum(x.nbytes for x in inputs)


def test_attention_saves_no_gathered_keys_and_builds_no_score_matrix():
    with one_rank_of(4) as group:
        layout = ops.SequenceLayout([4096], group)
        q, k, v = (torch.zeros(1024, 1, 16, requires_grad=True) for _ in range(3))
        with Dispatches() as meter, saved_bytes() as saved:
            ops.causal_attention(q, k, v, layout).sum().backward()
    assert saved.total < 4.1 * q.nbytes
    assert meter.largest == 4 * (k.nbytes + v.nbytes)


@pytest.mark.parametrize("cp", [1, 8])
def test_the_triton_delta_rule_leaves_no_arithmetic_to_torch(cp):
    with one_rank_of(cp) as group:
        layout = ops.SequenceLayout([100_000, 31_072], group)
        fused = torch.empty(layout.local_tokens, 20, 128, dtype=torch.bfloat16, device="meta")
        gates = torch.empty(layout.local_tokens, 24, device="meta")
        inputs = [x.requires_grad_() for x in (*fused.split([4, 4, 12], dim=1), *gates.chunk(2, dim=1))]
        d_out = ops.gated_delta_rule(*inputs, layout, "triton")  # the first call uploads the plan
        with Dispatches() as meter:
            out = ops.gated_delta_rule(*inputs, layout, "triton")
            torch.autograd.grad(out, inputs, d_out)
    assert meter.computed == []


def test_launches_and_bytes_beside_flas_own_context_parallelism():
    def count(kernel):
        with Dispatches() as meter:
            launches = interpreted_launches(kernel, dist.group.WORLD, 256, (1, 1))
        return len(launches), sum(x.bytes for x in launches), meter.bytes_sent(8)

    def run():
        dist.destroy_process_group()
        import_fla()
        with one_rank_of(8, rank=3):
            ours = count(OURS)
            with interpreting_fla():
                return ours, count("FLA, zigzag")

    [((launches, moved, sent), theirs)] = run_ranks(1, run)
    assert launches <= 0.5 * theirs[0]
    assert moved <= 0.7 * theirs[1]
    assert 0 < sent <= theirs[2]


def test_fake_tensors_trace_a_million_tokens():
    with one_rank_of(8, rank=3) as group, FakeTensorMode():
        layout = ops.SequenceLayout([2**20], group)
        run_layer_ops(layout, device="cpu")
        q = torch.zeros(layout.local_tokens, 6, 256, dtype=torch.bfloat16, requires_grad=True)
        ops.causal_attention(q, q[:, :1], q[:, :1], layout).sum().backward()
    assert q.grad.shape == q.shape
