"""The delta rule's forward plus backward on a rank of CP8, ours beside FLA's own context parallelism.

    python -m benchmarks.kernel_counts

The shapes are those of Qwen3.5-27B at TP4, in bf16, on one sample. The null GPU counts launches, memory and what NCCL
is asked to send. Triton's interpreter counts what the kernels load, store and multiply, with FLA's largest tiles and
without its passes in torch. Counts ignore caches and occupancy. They are not timings.
"""

import argparse
from collections import Counter
from contextlib import nullcontext
from functools import cache

import torch
import torch.distributed as dist

from benchmarks.tables import table
from harness import null_gpu
from harness.null_gpu import probes
from harness.ops.beside_fla import DIM, FLA_LAYOUTS, OURS, interpreted_launches, training_pass
from harness.ops.compiler import one_rank_of
from harness.ops.fla_stand_in import import_fla, interpreting_fla
from slimecp.ops import SequenceLayout
from slimecp.ops.delta_rule.scan import Inputs
from slimecp.ops.delta_rule.triton_scan import CHUNK, plan_for_card

RANKS, RANK, KEY_HEADS, VALUE_HEADS = 8, 3, 4, 12
KERNELS = OURS, *FLA_LAYOUTS
MIB = 2**20


def on_the_null_gpu(lengths):
    from harness.null_gpu.rank import join_alone

    join_alone(RANK, RANKS)
    return {(kernel, tokens): _requests(kernel, tokens) for kernel in KERNELS for tokens in lengths}


def _requests(kernel, tokens):
    one_pass = training_pass(kernel, dist.group.WORLD, tokens, (KEY_HEADS, VALUE_HEADS), "cuda")
    one_pass()  # builds the tables that all layers share
    torch.cuda.reset_peak_memory_stats()
    counts, calls, held = probes.counts(), probes.nccl_call_count(), torch.cuda.memory_allocated()
    one_pass()
    done, exchanges = probes.counts() - counts, probes.nccl_calls(calls)
    assert {call.name for call in exchanges} == {"ncclAllGather"}
    return {
        "Launches": done.launches + done.copies + done.products,
        "MiB sent": sum(call.bytes for call in exchanges) * (RANKS - 1) / MIB,
        "MiB at the peak": (torch.cuda.max_memory_allocated() - held) / MIB,
    }


def traffic(kernel, tokens):
    """By kernel, the bytes and FLOPs of all heads.

    Key heads do the same work, and with a given number of spans so does every further chunk. So one key head is
    interpreted with one chunk to a span, and with two, and the rest follows.
    """
    spans = _spans(tokens) if kernel == OURS else 2
    one, two = (_interpreted(kernel, spans, chunks) for chunks in (1, 2))
    further = tokens / (spans * CHUNK) - 1
    return {key: KEY_HEADS * (one[key] + further * (two[key] - one[key])) for key in two}


def _spans(tokens):
    """As many as the whole card is given."""
    v = torch.empty(tokens, VALUE_HEADS, DIM, dtype=torch.bfloat16, device="meta")
    return len(plan_for_card(SequenceLayout([RANKS * tokens], dist.group.WORLD), Inputs(v, v, v, v, v)).spans)


@cache
def _interpreted(kernel, spans, chunks):
    span, heads, totals = chunks * CHUNK, (1, VALUE_HEADS // KEY_HEADS), Counter()
    with nullcontext() if kernel == OURS else interpreting_fla():
        for launch in interpreted_launches(kernel, dist.group.WORLD, spans * span, heads, span):
            totals.update({(launch.name, "bytes"): launch.bytes, (launch.name, "flops"): launch.flops})
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 1024], help="of a rank; multiples of 128")
    parser.add_argument("--kernels", action="store_true", help="also list each kernel's traffic")
    args = parser.parse_args()
    # Nothing is compiled, so FLA's autotuner tries nothing.
    requests = null_gpu.call(on_the_null_gpu, args.tokens, compile_kernels=False, variables={"FLA_FLASH_QLA": "0"})
    import_fla()
    rows, details = [], []
    with one_rank_of(RANKS, RANK):
        for tokens in args.tokens:
            for kernel in KERNELS:
                case, counts = {"Kernel": kernel, "Tokens a rank": tokens}, traffic(kernel, tokens)
                moved = {name: count / MIB for (name, kind), count in counts.items() if kind == "bytes"}
                flops = sum(count for (_, kind), count in counts.items() if kind == "flops")
                rows.append(case | requests[kernel, tokens] | {"MiB moved": sum(moved.values()), "GFLOP": flops / 1e9})
                details += [case | {"Launch": name, "MiB moved": size} for name, size in moved.items()]
    print(table(rows), table(details) if args.kernels else "", sep="\n")


if __name__ == "__main__":
    from benchmarks import kernel_counts  # under the name by which the other process can import it

    kernel_counts.main()
