"""Launches, bytes and FLOPs of the delta rule's forward plus backward, ours beside FLA's, counted in the interpreter.

    python -m benchmarks.kernel_counts

Counts ignore caches and occupancy. They are not timings.
"""

import argparse
from unittest.mock import patch

import torch

from harness.ops.cases import delta_rule_case
from harness.ops.compiler import one_rank_of
from harness.ops.fla_stand_in import import_fla, interpreting_fla
from harness.ops.traffic import counting
from slimecp.ops import SequenceLayout, gated_delta_rule
from slimecp.ops.kernels import launch

KEY_HEADS, VALUE_HEADS, DIM = 1, 3, 128


def measure(backend, tokens, group=None):
    """Each launch's traffic, and the results."""
    layout = SequenceLayout([tokens * (group.size() if group else 1)], group)
    case = delta_rule_case([tokens], KEY_HEADS, VALUE_HEADS, DIM, DIM).to(torch.float16)
    inputs = [x.requires_grad_() for x in case.tokens.values()]
    with counting() as launches:
        out = gated_delta_rule(*inputs, layout, backend)
        results = [out.detach(), *torch.autograd.grad(out, inputs, case.d_out)]
    return launches, results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="also 16,384 tokens per rank, which takes some minutes")
    parser.add_argument("--launches", action="store_true", help="list every launch")
    args = parser.parse_args()
    import_fla()

    with interpreting_fla():
        rows = [("FLA", 256, *measure("fla", 256))]
    rows.append(("slimecp", 256, *measure("triton", 256)))
    for theirs, ours in zip(rows[0][3], rows[1][3], strict=True):
        assert (ours - theirs).abs().max() < 5e-3 * theirs.abs().max()
    with one_rank_of(8, rank=3) as group:
        rows.append(("slimecp, a rank of CP8", 256, *measure("triton", 256, group)))
    if args.full:
        # A quarter of the heads on a quarter of an H100 is split into the same spans as 4/12 heads on the whole.
        with patch.object(launch, "H100", launch.Card(90, launch.H100.multiprocessors // 4)):
            rows.append(("slimecp, split into spans", 16384, *measure("triton", 16384)))
            with one_rank_of(8, rank=3) as group:
                rows.append(("slimecp, split, a rank of CP8", 16384, *measure("triton", 16384, group)))

    print(f"{KEY_HEADS}/{VALUE_HEADS} heads of {DIM}, fp16, per token and value head\n")
    print("| | Tokens per rank | Launches | KB | Against FLA | kFLOP |\n" + "|---" * 6 + "|")
    fla_bytes = sum(x.bytes for x in rows[0][2]) / (256 * VALUE_HEADS)
    for name, tokens, launches, _ in rows:
        size, flops = (sum(getattr(x, key) for x in launches) / (tokens * VALUE_HEADS) for key in ("bytes", "flops"))
        cells = name, tokens, len(launches), f"{size / 1e3:.1f}", f"{size / fla_bytes:.2f}x", f"{flops / 1e3:.0f}"
        print(f"| {' | '.join(map(str, cells))} |")
        for x in launches if args.launches else ():
            print(f"| {x.name} | | | {x.bytes / (tokens * VALUE_HEADS * 1e3):.2f} | | |")


if __name__ == "__main__":
    main()
