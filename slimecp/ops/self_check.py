"""The start-up check of a back end against the torch one.

A kernel that is right in the interpreter can still be miscompiled for some card, and training would not notice.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from slimecp.ops.backend import relative_error, resolve_backend
from slimecp.ops.convolution import causal_conv1d
from slimecp.ops.delta_rule import gated_delta_rule
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.norm import gated_rms_norm
from slimecp.ops.retention import causal_retention
from slimecp.ops.retention.rotation import rotate_pairs

# Of a tensor's norm. Well above rounding, and well below the effect of a lost term.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# The long sample is split into spans on a GPU, which brings in the summaries. The interpreter gets a short pack.
_GPU_LENGTHS, _CPU_LENGTHS = (1700, 1, 63, 130), (67, 2)

_Checks = dict[str, tuple[Callable[..., Tensor], dict[str, Tensor]]]  # by name: the op, and its inputs


def check_backend(
    backend: str,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    conv_width: int,
    dtype: torch.dtype,
    device: torch.device | str,
) -> None:
    """Raise RuntimeError unless the back end's outputs and gradients match torch's, for one rank's head shapes.

    It uses no collective and leaves the global random state alone.
    """
    backend, device = resolve_backend(backend, device), torch.device(device)
    if backend == "torch":
        return
    layout, normal = _pack_for(device, dtype)
    if device.type != "cuda":
        key_heads, value_heads = 1, value_heads // key_heads
    # Slices of fused tensors, as in the model: strides are compiled in, so these are the binaries that will train.
    tokens, sizes = layout.local_tokens, [key_heads * key_dim, key_heads * key_dim, value_heads * value_dim]
    widths = [sum(sizes), sizes[2], value_heads, value_heads]
    x, gate, b, a = normal(tokens, sum(widths)).split(widths, dim=1)
    q, k, v = normal(tokens, sum(sizes)).split(sizes, dim=1)
    keys, values = (tokens, key_heads, key_dim), (tokens, value_heads, value_dim)
    # Slow decay and weak writes, because a state that is soon forgotten can be lost unnoticed.
    g, beta = -0.004 * a.float().sigmoid(), (2 * b - 3).sigmoid()
    checks: _Checks = {
        "delta rule": (
            partial(gated_delta_rule, layout=layout),
            {"q": q.view(keys), "k": k.view(keys), "v": v.view(values), "g": g, "beta": beta},
        ),
        "convolution": (partial(causal_conv1d, layout=layout), {"x": x, "weight": normal(sum(sizes), conv_width)}),
        "gated norm": (
            partial(gated_rms_norm, eps=1e-6),
            {"x": normal(*values), "gate": gate.view(values), "weight": normal(value_dim, dtype=torch.float32)},
        ),
    }
    advice = f"Use --gdn-backend {'triton' if backend == 'fla' else 'fla'} or torch, or another Triton version."
    _compare(checks, backend, f"{key_heads}/{value_heads} heads of {key_dim}/{value_dim}", dtype, device, advice)


def check_retention_backend(
    backend: str, heads: int, key_dim: int, value_dim: int, dtype: torch.dtype, device: torch.device | str
) -> None:
    """As `check_backend`, for the ops of a retention layer."""
    backend, device = resolve_backend(backend, device), torch.device(device)
    if backend == "torch":
        return
    layout, normal = _pack_for(device, dtype)
    tokens, heads = layout.local_tokens, heads if device.type == "cuda" else 1
    widths = [heads * key_dim, heads * key_dim, heads * value_dim, heads * value_dim]
    x, _, v, gate = (part.unflatten(1, (heads, -1)) for part in normal(tokens, sum(widths)).split(widths, dim=1))
    wide = partial(normal, dtype=torch.float32)
    angles, log_decay = wide(tokens, key_dim // 2), -0.004 * wide(heads).sigmoid()
    checks: _Checks = {
        "retention": (
            partial(causal_retention, log_decay=log_decay, layout=layout),
            {"q": normal(*x.shape), "k": normal(*x.shape), "v": v},
        ),
        "rotation": (partial(rotate_pairs, cos=angles.cos(), sin=angles.sin(), scale=wide(tokens, heads)), {"x": x}),
        "gated norm": (
            partial(gated_rms_norm, eps=1e-6),
            {"x": normal(*v.shape), "gate": gate, "weight": wide(value_dim)},
        ),
    }
    advice = "Use --gdn-backend torch, or another Triton version."
    _compare(checks, backend, f"{heads} heads of {key_dim}/{value_dim}", dtype, device, advice)


def _pack_for(device: torch.device, dtype: torch.dtype) -> tuple[SequenceLayout, Callable[..., Tensor]]:
    """The samples to check on, and a source of random tensors."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    return SequenceLayout(_GPU_LENGTHS if device.type == "cuda" else _CPU_LENGTHS), normal


def _compare(checks: _Checks, backend: str, heads: str, dtype: torch.dtype, device: torch.device, advice: str) -> None:
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    for name, (op, inputs) in checks.items():
        subject = f"The {backend} back end's {name} ({heads}, {dtype}, on {place})"
        expected = _results(op, inputs, "torch")
        try:
            found = _results(op, inputs, backend)
        except Exception as error:
            raise RuntimeError(f"{subject} does not run: {error}\n{advice}") from error
        errors = {key: relative_error(found[key], expected[key]) for key in expected}
        if wrong := [f"{key} by {error:.1e}" for key, error in errors.items() if not error <= _TOLERANCES[dtype]]:
            raise RuntimeError(
                f"{subject} differs from the torch back end: {', '.join(wrong)}, where {_TOLERANCES[dtype]:.0e} is "
                f"allowed. {advice}"
            )


@torch.enable_grad()
def _results(op: Callable[..., Tensor], inputs: dict[str, Tensor], backend: str) -> dict[str, Tensor]:
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out = op(**leaves, backend=backend)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    grads = torch.autograd.grad(out, list(leaves.values()), d_out)
    return {"the output": out.detach()} | {f"the gradient of {name}": x for name, x in zip(leaves, grads, strict=True)}
