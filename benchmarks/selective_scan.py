"""Mamba-2's selective scan beside its peers, forward plus backward on one sample, with Nemotron 3 Nano's heads at TP2.

    python -m benchmarks.selective_scan counts    # the Triton kernels beside FLA's simple GLA, in bf16
    python -m benchmarks.selective_scan cpu       # the torch back end beside transformers', in fp32 on one thread

Simple GLA is FLA's nearest kernel. It has no groups, steps or skips, which torch supplies, and no context parallelism.
The null GPU counts launches and memory. Triton's interpreter counts what the kernels load and store, with FLA's largest
tiles and without its passes in torch. Counts ignore caches, and are not timings. CPU times are the best of interleaved
repeats.
"""

import argparse
import gc
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist

from benchmarks.tables import table
from harness import null_gpu
from harness.null_gpu import probes
from harness.ops.compiler import one_rank_of
from harness.ops.fla_stand_in import import_fla
from harness.ops.selective import FLA, FLA_ALONE, NANO_AT_TP2, OURS, interpreted_launches, selective_case, training_pass
from slimecp.ops import SequenceLayout, selective_scan
from slimecp.ops.selective.scan import CHUNK

RANKS, RANK, MIB = 8, 3, 2**20
ROWS = {OURS: (OURS, 1), f"{OURS}, a rank of CP{RANKS}": (OURS, RANKS), FLA: (FLA, 1), FLA_ALONE: (FLA_ALONE, 1)}


def on_the_null_gpu(tokens):
    from harness.null_gpu.rank import join_alone

    join_alone(RANK, RANKS)
    return {
        name: requests_of(training_pass(kernel, dist.group.WORLD if cp > 1 else None, tokens, NANO_AT_TP2, "cuda"))
        for name, (kernel, cp) in ROWS.items()
    }


def requests_of(one_pass):
    one_pass()  # builds the tables that all layers share
    gc.collect()  # or an earlier row's tensors might be freed during the pass
    torch.cuda.reset_peak_memory_stats()
    counts, held = probes.counts(), torch.cuda.memory_allocated()
    one_pass()
    done, peak = probes.counts() - counts, torch.cuda.max_memory_allocated() - held
    return {"Launches": done.launches + done.copies + done.products, "MiB at the peak": peak / MIB}


def moved_bytes(kernel, cp, tokens):
    """Groups do the same work, and so does every further chunk. So one group is interpreted at two short lengths."""
    groups = NANO_AT_TP2["groups"]
    shape, unit = NANO_AT_TP2 | {"groups": 1, "heads": NANO_AT_TP2["heads"] // groups}, CHUNK * min(cp, 2)
    with one_rank_of(cp, RANK) if cp > 1 else nullcontext() as group:
        one, two = (sum(x.bytes for x in interpreted_launches(kernel, group, n * unit, shape)) for n in (1, 2))
    return groups * (one + (tokens / unit - 1) * (two - one))


def counts(tokens):
    requests = null_gpu.call(on_the_null_gpu, tokens, compile_kernels=False)
    import_fla()
    moved = {row: moved_bytes(*row, tokens) / MIB for row in ROWS.values() if row[0] != FLA}
    moved[FLA, 1] = moved[FLA_ALONE, 1]
    return [{"Kernel": name} | requests[name] | {"MiB moved by Triton": moved[row]} for name, row in ROWS.items()]


def ours(*inputs):
    return selective_scan(*inputs, SequenceLayout([len(inputs[0])]), "torch")


def transformers_with(chunk):
    from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan

    def scan(q, k, v, dt, log_rates, step_bias, skips):
        inputs = v[None], dt[None], -log_rates.exp(), k[None], q[None]
        return mamba2_chunk_scan(*inputs, chunk, D=skips, dt_bias=step_bias, dt_softplus=True)[0]

    return scan


def cpu(tokens):
    scans = {OURS: ours} | {f"transformers, chunks of {size}": transformers_with(size) for size in (128, 64)}
    return cpu_times(selective_case([tokens], **NANO_AT_TP2), scans)


def cpu_times(case, scans, repeats=3):
    """The first scan is ours, and the others must agree with it."""
    torch.set_num_threads(1)
    seconds, results = {name: [] for name in scans}, {}
    for _ in range(repeats):
        for name, scan in scans.items():
            inputs = [x.detach().requires_grad_() for x in (case.tokens | case.weights).values()]
            start = time.process_time()
            out = scan(*inputs)
            results[name] = (out.detach(), *torch.autograd.grad(out, inputs, case.d_out))
            seconds[name].append(time.process_time() - start)
    for mine, *theirs in zip(*results.values(), strict=True):
        assert all((mine - each).norm() < 1e-4 * each.norm() for each in theirs)
    best = {name: min(times) for name, times in seconds.items()}
    return [{"Scan": name, "Seconds": each, "Against slimecp": each / best[OURS]} for name, each in best.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("counts", "cpu"))
    parser.add_argument("--tokens", type=int, help="default: 16,384 for counts, and 4,096 on the CPU")
    args = parser.parse_args()
    print(table(counts(args.tokens or 16384) if args.what == "counts" else cpu(args.tokens or 4096)))


if __name__ == "__main__":
    from benchmarks import selective_scan as module  # under the name by which the other process can import it

    module.main()
