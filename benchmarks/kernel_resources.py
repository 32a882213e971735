"""What the compiler makes of each launch, ours beside FLA's: bf16, 4/12 heads of 128, 16,384 tokens per rank.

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
    card = parser.parse_args().card

    with one_rank_of(8, rank=3) as group, compiling(card) as launches:
        run_layer_ops(SequenceLayout([8 * TOKENS], group))
    show(f"slimecp on sm_{card}, a rank of CP8", launches)

    import_fla(card)
    case = delta_rule_case([TOKENS], 4, 12, 128, 128).to(torch.bfloat16)
    inputs = [x.requires_grad_() for x in case.tokens.values()]
    with compiling(card) as launches:
        gated_delta_rule(*inputs, SequenceLayout([TOKENS]), "fla").backward(case.d_out)
    show(f"FLA's delta rule on sm_{card}, without CP", launches)


if __name__ == "__main__":
    main()
