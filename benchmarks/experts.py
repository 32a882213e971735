"""Times our grouped experts beside Megatron's SequentialMLP, forward plus backward, with the same weights and routing.

Run: python -m benchmarks.experts. The default shapes are one rank of Qwen3.5-35B-A3B at EP8.
"""

import argparse
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import slimecp.trainer  # noqa: F401  (makes Megatron importable without a GPU)

# isort: split
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP

from slimecp.models.experts import GroupedExperts

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)


def build(experts: int, hidden: int, size: int) -> tuple[GroupedExperts, SequentialMLP]:
    config = TransformerConfig(
        num_layers=1,
        hidden_size=hidden,
        num_attention_heads=1,
        num_moe_experts=experts,
        moe_ffn_hidden_size=size,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        params_dtype=DTYPE,
        perform_initialization=False,
    )
    config.gdn_backend = "auto"  # type: ignore[attr-defined]
    grouped = GroupedExperts(experts, config)
    layers = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    sequential = SequentialMLP(experts, config, layers, ProcessGroupCollection.use_mpu_process_groups())
    with torch.no_grad():
        for index, expert in enumerate(sequential.local_experts):
            expert.linear_fc1.weight.copy_(grouped.gate_up_proj[index].normal_(std=hidden**-0.5))
            expert.linear_fc2.weight.copy_(grouped.down_proj[index].normal_(std=size**-0.5))
    return grouped, sequential


def training_pass(module: torch.nn.Module, *inputs: torch.Tensor) -> Callable[[], torch.Tensor]:
    tokens, counts, weights, upstream = inputs

    def run() -> torch.Tensor:
        output = module(tokens, counts, weights)[0]
        return torch.autograd.grad(output, [tokens, weights, *module.parameters()], upstream)[0]

    return run


def seconds(run: Callable[[], object]) -> float:
    """On a CPU this is the process's own time, which other work on the machine disturbs least."""
    clock = time.perf_counter if ON_GPU else time.process_time
    torch.cuda.synchronize()
    start = clock()
    run()
    torch.cuda.synchronize()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=32, help="on this rank")
    parser.add_argument("--hidden-size", type=int, default=2048)
    parser.add_argument("--expert-size", type=int, default=512)
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 32768] if ON_GPU else [512, 4096])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    with warnings.catch_warnings(action="ignore"):  # Megatron's advice on options that play no part here
        modules = build(args.experts, args.hidden_size, args.expert_size)

    where = torch.cuda.get_device_name() if ON_GPU else "one CPU thread"
    print(
        f"{args.experts} experts of {args.hidden_size} x {args.expert_size}, {DTYPE}, {where}, best of {args.repeats}"
    )
    print("| Routed tokens | Grouped, ms | SequentialMLP, ms | Speed ratio |\n|---|---|---|---|")
    for count in args.tokens:
        counts = torch.multinomial(torch.rand(args.experts), count, replacement=True).bincount(minlength=args.experts)
        tokens, upstream = torch.randn(2, count, args.hidden_size, dtype=DTYPE, device=DEVICE)
        weights = torch.rand(count, device=DEVICE, requires_grad=True)
        passes = [training_pass(module, tokens.requires_grad_(), counts, weights, upstream) for module in modules]
        tolerance = 3e-2 if ON_GPU else 1e-4
        torch.testing.assert_close(*(run() for run in passes), atol=tolerance, rtol=tolerance)
        timings = [[seconds(run) for run in passes] for _ in range(args.repeats)]
        grouped, sequential = map(min, zip(*timings, strict=True))
        print(f"| {count:,} | {grouped * 1e3:,.1f} | {sequential * 1e3:,.1f} | {sequential / grouped:.2f}x |")


if __name__ == "__main__":
    main()
