"""The start-up check of a KDA layer's ops."""

from functools import partial

import torch

from slimecp.ops.convolution import causal_conv1d
from slimecp.ops.kimi_delta import kimi_delta_rule
from slimecp.ops.norm import gated_rms_norm
from slimecp.ops.self_check import KernelCheck


def check_kimi_backend(
    backend: str,
    heads: int,
    dim: int,
    conv_width: int,
    dtype: torch.dtype,
    device: torch.device | str,
    cp_size: int | None = None,
) -> None:
    """Raise RuntimeError unless the ops of a KDA layer match torch's, for one rank's heads."""
    check = KernelCheck(backend, dtype, device, cp_size)
    if check.backend == "torch":
        return
    heads = heads if check.on_gpu else 1
    normal, wide, shape = check.normal, partial(check.normal, dtype=torch.float32), f"for {heads} heads of {dim}"
    channels = 3 * heads * dim
    x, b = normal(check.tokens, channels + heads).split([channels, heads], dim=1)
    q, k, v = normal(check.tokens, 3, heads, dim).unbind(1)
    # Weak writes and mostly slow decay, because a state that is soon forgotten can be lost unnoticed.
    tokens = {"q": q, "k": k, "v": v, "a": normal(*k.shape), "b": b.sub_(3)}
    weights = {"log_rates": wide(heads).sigmoid() - 1, "step_bias": 3 * wide(heads, dim) - 5}
    check.compare_packed(f"Kimi delta rule {shape}", kimi_delta_rule, tokens, weights)
    check.compare_packed(f"convolution {shape}", causal_conv1d, {"x": x}, {"weight": normal(channels, conv_width)})
    out, gate = (normal(check.rows, heads, dim) for _ in range(2))
    norm = partial(gated_rms_norm, eps=1e-5, activation="sigmoid")
    check.compare(f"gated norm {shape}", norm, x=out, gate=gate, weight=normal(dim))
