"""The start-up check of a Mamba-2 layer's ops."""

from functools import partial

import torch

from slimecp.ops.convolution import causal_conv1d
from slimecp.ops.group_norm import gated_group_norm
from slimecp.ops.selective import selective_scan
from slimecp.ops.self_check import KernelCheck


def check_mamba_backend(
    backend: str,
    groups: int,
    heads: int,
    key_dim: int,
    value_dim: int,
    conv_width: int,
    dtype: torch.dtype,
    device: torch.device | str,
    cp_size: int | None = None,
) -> None:
    """Raise RuntimeError unless the ops of a Mamba-2 layer match torch's, for one rank's groups and heads."""
    check = KernelCheck(backend, dtype, device, cp_size)
    if check.backend == "torch":
        return
    if not check.on_gpu:
        groups, heads = 1, min(2, heads // groups)
    normal, shape = check.normal, f"for {groups}/{heads} heads of {key_dim}/{value_dim}"
    sizes = [heads * value_dim, groups * key_dim, groups * key_dim]
    channels = sum(sizes)
    gate, x, dt = normal(check.tokens, sizes[0] + channels + heads).split([sizes[0], channels, heads], dim=1)
    v, k, q = normal(check.tokens, channels).split(sizes, dim=1)
    q, k, v = q.unflatten(1, (groups, -1)), k.unflatten(1, (groups, -1)), v.unflatten(1, (heads, -1))
    # Slow decay, because a state that is soon forgotten can be lost unnoticed.
    log_rates = normal(heads, dtype=torch.float32).sigmoid() - 6
    weights = {"log_rates": log_rates, "step_bias": normal(heads), "skips": normal(heads)}
    check.compare_packed(f"selective scan {shape}", selective_scan, {"q": q, "k": k, "v": v, "dt": dt}, weights)
    weights = {"weight": normal(channels, conv_width), "bias": normal(channels)}
    check.compare_packed(f"convolution {shape}", causal_conv1d, {"x": x}, weights)
    gate, norm = gate[: check.rows].unflatten(1, (groups, -1)), partial(gated_group_norm, eps=1e-5)
    check.compare(f"gated norm {shape}", norm, x=normal(*gate.shape), gate=gate, weight=normal(sizes[0]))
