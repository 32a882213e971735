"""One context-parallel GDN layer, forward plus backward: ours, Megatron's head-splitting one, and the gather baseline.

    python -m benchmarks.cp_layer

Times come from two real gloo ranks with one thread each. Bytes and memory are counted on tensors without data.
"""

import argparse
import contextlib
import time
import warnings
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F

import slimecp.trainer  # noqa: F401  makes Megatron importable without a GPU

# isort: split
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm import gated_delta_net as megatron_gdn

from benchmarks.gather_baseline import GatheredGatedDeltaNet
from harness.ops.compiler import one_rank_of
from harness.ops.meters import Dispatches, saved_bytes
from harness.ranks import run_ranks
from slimecp import blocks
from slimecp.models.common import MegatronConfig, Pack, RMSNorm
from slimecp.models.gated_delta_net import GatedDeltaNet
from slimecp.ops import SequenceLayout

LAYERS = ("slimecp", "Megatron", "gather")
DIM = 128
# Hidden size, key heads and value heads on one TP rank.
SHAPES = {"0.8B": (1024, 16, 16), "27B-TP4": (5120, 4, 12)}
MIB = 2**20


def build(name, shape, tokens, dtype=torch.float32, backend="torch", device="cpu"):
    """A function that runs this rank's forward, and its input."""
    hidden, key_heads, value_heads = SHAPES[shape]
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(
            context_parallel_size=dist.get_world_size(), create_gloo_process_groups=False
        )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    spec = blocks.GatedDeltaNet(hidden, blocks.GdnShape(key_heads, value_heads, DIM, DIM, conv_width=4))
    config = MegatronConfig(
        architecture=None, gdn_backend=backend, num_layers=1, hidden_size=hidden,
        num_attention_heads=8, context_parallel_size=groups.cp.size(), params_dtype=dtype, activation_func=F.silu,
        perform_initialization=False, deterministic_mode=True, gdn_kernel_backend="torch", linear_conv_kernel_dim=4,
        linear_num_key_heads=key_heads, linear_num_value_heads=value_heads, linear_key_head_dim=DIM,
        linear_value_head_dim=DIM,
    )  # fmt: skip
    layout = SequenceLayout([tokens], groups.cp)
    if name == "Megatron":
        parts = megatron_gdn.GatedDeltaNetSubmodules(
            tensor_parallel.ColumnParallelLinear, RMSNorm, tensor_parallel.RowParallelLinear
        )
        with patch.object(megatron_gdn.common, "HAVE_FLA", True):  # its torch path does not use FLA
            layer = megatron_gdn.GatedDeltaNet(config, parts, layer_number=1, pg_collection=groups)
    else:
        layer = (GatedDeltaNet if name == "slimecp" else GatheredGatedDeltaNet)(config, groups, spec)
    for parameter in layer.to(device).parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    if device == "cpu":
        layer.dt_bias.data.fill_(-4)  # fast decay would slow the peers down with denormals
    x = torch.randn(layout.local_tokens, 1, hidden, dtype=dtype, device=device, requires_grad=True)
    if name == "Megatron":
        return lambda: layer(x, None)[0], x
    return lambda: layer(x, Pack(layout=layout)), x


def time_layers(shape, tokens, repeats):
    """Per layer, the best wall time and the best CPU time of this rank."""
    layers = {name: build(name, shape, tokens) for name in LAYERS}
    times = {name: [] for name in LAYERS}
    for _ in range(repeats):
        for name, (forward, x) in layers.items():
            dist.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            forward().backward(torch.ones_like(x))
            dist.barrier()
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    return {name: tuple(map(min, zip(*runs, strict=True))) for name, runs in times.items()}


@contextlib.contextmanager
def traced_rank(cp):
    with one_rank_of(cp, rank=1):
        try:
            yield
        finally:
            parallel_state.destroy_model_parallel()


def count(name, shape, tokens, cp, **options):
    """Bytes sent, saved for backward, and allocated at the peak."""
    with traced_rank(cp):
        forward, x = build(name, shape, tokens, device="meta", **options)
        with Dispatches() as meter:
            with saved_bytes() as saved:
                output = forward()
            output.backward(torch.ones_like(x))
    return meter.bytes_sent(cp), saved.total, meter.peak


def megatron_bytes(shape, tokens, cp, itemsize):
    """Its all-to-alls carry the input projection and the gated output, once each way."""
    _, key_heads, value_heads = SHAPES[shape]
    width = DIM * (2 * key_heads + 3 * value_heads) + 2 * value_heads
    return 2 * (tokens // cp) * width * itemsize * (cp - 1) // cp


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=3, help="0 skips the timing")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="megatron")

    if args.repeats:
        ranks = run_ranks(2, time_layers, "0.8B", args.tokens, args.repeats, timeout=3600)
        slowest = {name: [max(rank[name][kind] for rank in ranks) for kind in (0, 1)] for name in LAYERS}
        print(f"Time at CP2: the 0.8B's layer, {args.tokens} tokens, fp32\n")
        print("| Layer | Wall seconds | Busier rank's CPU seconds |\n|---|---|---|")
        for name, times in slowest.items():
            cells = [f"{time:.1f} ({time / ours:.2f}x)" for time, ours in zip(times, slowest["slimecp"], strict=True)]
            print(f"| {name} | {' | '.join(cells)} |")

    print(f"\nMiB per rank: the 0.8B's layer, {args.tokens} tokens, fp32\n")
    print("| CP | Layer | Sent | Saved for backward | Peak |\n|---|---|---|---|---|")
    for cp in (2, 4, 8):
        for name in LAYERS:
            counts = count(name, "0.8B", args.tokens, cp)
            assert name != "Megatron" or counts[0] == megatron_bytes("0.8B", args.tokens, cp, 4)
            print(f"| {cp} | {name} | {' | '.join(f'{size / MIB:.0f}' for size in counts)} |")

    print("\nMiB sent per rank over the CP group: CP8, 131072 tokens, bf16\n")
    print("| Shape | slimecp | Megatron, by formula | gather |\n|---|---|---|---|")
    for shape in SHAPES:
        ours, gather = (
            count(name, shape, 131072, 8, dtype=torch.bfloat16, backend="triton")[0] for name in ("slimecp", "gather")
        )
        peers = [f"{size / MIB:.0f} ({size / ours:.1f}x)" for size in (megatron_bytes(shape, 131072, 8, 2), gather)]
        print(f"| {shape} | {ours / MIB:.0f} | {' | '.join(peers)} |")


if __name__ == "__main__":
    main()
