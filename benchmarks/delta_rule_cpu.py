"""The delta rule's torch back end beside transformers' chunked one, forward plus backward on one CPU thread.

    python -m benchmarks.delta_rule_cpu

Times are process CPU time, the best of interleaved repeats, so other load on the machine matters little.
"""

import argparse
import time

import torch

from harness.ops.cases import delta_rule_case
from harness.ops.meters import saved_bytes
from slimecp.cpu.transformers import use_torch_kernels
from slimecp.ops import SequenceLayout, gated_delta_rule


def ours(q, k, v, g, beta):
    return gated_delta_rule(q, k, v, g, beta, SequenceLayout([len(v)]), "torch")


def theirs(q, k, v, g, beta):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    return torch_chunk_gated_delta_rule(*(x[None] for x in (q, k, v, g, beta)), use_qk_l2norm_in_kernel=True)[0][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    use_torch_kernels()
    theirs(*delta_rule_case([64]).tokens.values())  # keeps the import out of the timing
    short, long = (delta_rule_case([tokens], 4, 12, 128, 128) for tokens in (args.tokens, 10 * args.tokens))
    runs = {"slimecp": (ours, short), "transformers": (theirs, short), "slimecp, 10x the tokens": (ours, long)}

    seconds, saved, results = {name: [] for name in runs}, {}, {}
    for _ in range(args.repeats):
        for name, (op, case) in runs.items():
            inputs = [x.detach().requires_grad_() for x in case.tokens.values()]
            start = time.process_time()
            with saved_bytes() as meter:
                out = op(*inputs)
            results[name] = (out.detach(), *torch.autograd.grad(out, inputs, case.d_out))
            seconds[name].append(time.process_time() - start)
            saved[name] = meter.total / sum(x.nbytes for x in inputs)
    torch.testing.assert_close(results["slimecp"], results["transformers"], rtol=1e-3, atol=1e-4)

    print(f"4/12 heads of 128, fp32, {args.tokens} tokens\n")
    print("| | Seconds | Against slimecp | Saved for backward, over the inputs |\n|---|---|---|---|")
    for name, times in seconds.items():
        print(f"| {name} | {min(times):.2f} | {min(times) / min(seconds['slimecp']):.1f}x | {saved[name]:.2f}x |")


if __name__ == "__main__":
    main()
