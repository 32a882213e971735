"""What the compiler makes of each launch, ours beside FLA's: bf16, heads of 128, 16,384 tokens per rank.

    python -m benchmarks.kernel_resources --card 90

FLA picks its settings by timing them, which needs a GPU. Here each kernel gets its largest tiles and most warps.
"""

import argparse

import torch

from harness.ops.cases import delta_rule_case
from harness.ops.compiler import MULTIPROCESSORS, compiling, one_rank_of, run_layer_ops
from harness.ops.fla_stand_in import import_fla
from slimecp.ops import SequenceLayout, gated_delta_rule

TOKENS = 16384


def show(title, launches):
    print(f"\n{title}\n\n| Launch | Programs | Warps | Registers | Spilled bytes | Shared KiB |\n" + "|---" * 6 + "|")
    for x in launches:
        print(f"| {x.name} | {x.programs} | {x.warps} | {x.registers} | {x.stack_bytes} | {x.shared_bytes // 1024} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", type=int, choices=MULTIPROCESSORS, default=90)
    parser.add_argument("--heads", type=int, nargs=2, default=[4, 12], help="a rank's key heads and value heads")
    parser.add_argument("--cp", type=int, default=8)
    parser.add_argument("--without-fla", action="store_true")
    args = parser.parse_args()
    card, heads = args.card, args.heads

    with one_rank_of(args.cp, rank=(args.cp - 1) // 2) as group, compiling(card) as launches:
        run_layer_ops(SequenceLayout([args.cp * TOKENS], group), *heads)
    show(f"slimecp on sm_{card}, a rank of CP{args.cp}", launches)
    if args.without_fla:
        return

    import_fla(card)
    case = delta_rule_case([TOKENS], *heads, 128, 128).to(torch.bfloat16)
    inputs = [x.requires_grad_() for x in case.tokens.values()]
    with compiling(card) as launches:
        gated_delta_rule(*inputs, SequenceLayout([TOKENS]), "fla").backward(case.d_out)
    show(f"FLA's delta rule on sm_{card}, without CP", launches)


if __name__ == "__main__":
    main()
