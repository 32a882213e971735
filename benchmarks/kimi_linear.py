"""KDA beside its peers, forward plus backward on one sample with Kimi Linear's heads at TP2, and that model's plan.

    python -m benchmarks.kimi_linear counts    # the Triton kernels beside FLA's KDA, in bf16
    python -m benchmarks.kimi_linear cpu       # the torch back end beside transformers', in fp32 on one thread
    python -m benchmarks.kimi_linear plan      # 1M tokens on 64 GPUs of 80 GB: the plan beside a trace

FLA runs its Triton kernels, with norms and gates fused. The null GPU counts launches and memory. The interpreter counts
what the kernels load, store and multiply, with FLA's largest tiles and without its passes in torch. Counts ignore
caches, and are not timings. CPU times are the best of interleaved repeats.
"""

import argparse
import inspect
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.selective_scan import MIB, RANK, RANKS, cpu_times, requests_of
from benchmarks.tables import table
from harness import null_gpu
from harness.kimi import kimi_shapes
from harness.ops.compiler import one_rank_of
from harness.ops.fla_stand_in import import_fla
from harness.ops.kimi import DIM, FLA, HEADS_AT_TP2, OURS, interpreted_launches, kimi_case, training_pass
from slimecp.ops import SequenceLayout, kimi_delta_rule
from slimecp.ops.delta_rule.scan import Inputs
from slimecp.ops.delta_rule.triton_scan import CHUNK, plan_for_card

ROWS = [(kernel, cp) for cp in (1, RANKS) for kernel in (OURS, FLA)]


def on_the_null_gpu(tokens):
    from harness.null_gpu.rank import join_alone

    join_alone(RANK, RANKS)
    groups = {1: None, RANKS: dist.group.WORLD}
    return [requests_of(training_pass(kernel, groups[cp], tokens, HEADS_AT_TP2, "cuda")) for kernel, cp in ROWS]


def traffic(kernel, cp, tokens):
    """Heads do the same work, and so does every further chunk of a span. So one is interpreted at two short lengths."""
    with one_rank_of(cp, RANK) if cp > 1 else nullcontext() as group:
        v = torch.empty(tokens, HEADS_AT_TP2, DIM, dtype=torch.bfloat16, device="meta")
        plan = plan_for_card(SequenceLayout([cp * tokens], group), Inputs(v, v, v, v, v))
        unit = CHUNK * (len(plan.spans) if kernel == OURS else min(cp, 2))
        one, two = (
            np.sum([(x.bytes, x.flops) for x in interpreted_launches(kernel, group, n * unit, 1, n * CHUNK)], axis=0)
            for n in (1, 2)
        )
    moved, flops = HEADS_AT_TP2 * (one + (tokens / unit - 1) * (two - one))
    return {"MiB moved by Triton": moved / MIB, "GFLOP": flops / 1e9}


def counts(tokens):
    triton_only = {"FLA_DISABLE_BACKEND_DISPATCH": "1"}  # as in the interpreter
    requests = null_gpu.call(on_the_null_gpu, tokens, compile_kernels=False, variables=triton_only)
    import_fla()
    rows = zip(ROWS, requests, strict=True)
    return [{"Kernel": kernel, "CP": cp} | asked | traffic(kernel, cp, tokens) for (kernel, cp), asked in rows]


def transformers_with(chunk):
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

    def scan(q, k, v, a, b, log_rates, step_bias):
        g = -log_rates.exp()[:, None] * F.softplus(a + step_bias)
        inputs = (x[None] for x in (q, k, v, g, b.sigmoid()))
        return inspect.unwrap(chunk_kimi_delta_attention)(*inputs, chunk, use_qk_l2norm_in_kernel=True)[0][0]

    return scan


def cpu(tokens):
    scans = {OURS: lambda *inputs: kimi_delta_rule(*inputs, SequenceLayout([tokens]), "torch")}
    scans |= {f"transformers, chunks of {size}": transformers_with(size) for size in (64, 16)}
    return cpu_times(kimi_case([tokens], HEADS_AT_TP2, DIM, DIM), scans)


def plan():
    from benchmarks.memory import print_job
    from benchmarks.nemotron import JOB, configure
    from slimecp.planner.plan import make_plan

    with tempfile.TemporaryDirectory() as parent:
        config = configure(kimi_shapes(Path(parent)), JOB)
        print(
            "GiB: stage; traced in backward and in any phase; planned tensors and in all. Then executed / model FLOPs"
        )
        print_job("Kimi Linear, 1M, 64 GPUs (TP2, CP32, EP8)", config)
        print(f"fits: {make_plan(config).fits}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("counts", "cpu", "plan"))
    parser.add_argument("--tokens", type=int, help="default: 16,384 for counts, and 512 on the CPU")
    args = parser.parse_args()
    if args.what == "plan":
        plan()
    else:
        print(table(counts(args.tokens or 16384) if args.what == "counts" else cpu(args.tokens or 512)))


if __name__ == "__main__":
    from benchmarks import kimi_linear as module  # under the name by which the other process can import it

    module.main()
