"""The selective scan: its definition, random inputs, a layer's ops, and the same work done by FLA."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F

from harness.ops.cases import Case
from harness.ops.fla_stand_in import interpreting_fla
from harness.ops.traffic import counting
from slimecp import ops

NANO_AT_TP2 = {"groups": 4, "heads": 32, "key_dim": 128, "value_dim": 64}  # Nemotron 3 Nano 30B-A3B
OURS, FLA, FLA_ALONE = "slimecp", "FLA", "FLA, given its inputs ready"


def definition(q, k, v, dt, log_rates, step_bias, skips):
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    state, outputs = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for q_t, k_t, v_t, step in zip(q, k, v, F.softplus(dt + step_bias, threshold=50), strict=True):
        written = k_t[:, :, None] * (step[:, None] * v_t)[:, None, :]
        state = state * (-log_rates.exp() * step).exp()[:, None, None] + written
        outputs.append((q_t[:, None, :] @ state)[:, 0] + skips[:, None] * v_t)
    return torch.stack(outputs)


def selective_case(lengths, groups=1, heads=2, key_dim=16, value_dim=24, rates=(1e-3, 0.3), seed=0):
    """Heads range between the two rates. By default the first hardly forgets, so that a lost state shows."""
    normal, total = partial(torch.randn, generator=torch.Generator().manual_seed(seed)), sum(lengths)
    shapes = {"q": (groups, key_dim), "k": (groups, key_dim), "v": (heads, value_dim), "dt": (heads,)}
    tokens = {name: normal(total, *shape) for name, shape in shapes.items()}
    log_rates = torch.linspace(*torch.tensor(rates).log(), heads)
    weights = {"log_rates": log_rates, "step_bias": normal(heads) - 1, "skips": normal(heads)}
    return Case(lengths, tokens, normal(total, heads, value_dim), definition, ops.selective_scan, weights)


def run_layer_ops(layout, groups, heads, key_dim, value_dim, dtype=torch.bfloat16):
    """Forward and backward of a Mamba-2 layer's scan and norm, on tensors without data that lie as the model's do."""
    leaf = partial(torch.empty, dtype=dtype, device="meta", requires_grad=True)
    sizes = [heads * value_dim, groups * key_dim, groups * key_dim]
    gate, _, dt = leaf(layout.local_tokens, sizes[0] + sum(sizes) + heads).split([sizes[0], sum(sizes), heads], dim=1)
    v, k, q = leaf(layout.local_tokens, sum(sizes)).split(sizes, dim=1)
    q, k, gate = (x.unflatten(1, (groups, -1)) for x in (q, k, gate))
    weights = leaf(heads, dtype=torch.float32), leaf(heads), leaf(heads)
    out = ops.selective_scan(q, k, v.unflatten(1, (heads, -1)), dt, *weights, layout, "triton")
    out = ops.gated_group_norm(out.view(gate.shape), gate, leaf(sizes[0]), 1e-5, "triton")
    out.backward(torch.empty_like(out))


def fla_inputs(q, k, v, dt, log_rates, step_bias):
    """For FLA's nearest kernel, simple GLA, which has no groups, steps or skips."""
    step = F.softplus(dt.float() + step_bias)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    return [x[None] for x in (q, k, (v * step[..., None]).to(v.dtype), -log_rates.float().exp() * step)]


def simple_gla(*ready):
    from fla.ops.simple_gla import chunk_simple_gla

    return chunk_simple_gla(*ready, scale=1.0)[0].squeeze(0)


def fla_scan(q, k, v, dt, log_rates, step_bias, skips):
    return torch.addcmul(simple_gla(*fla_inputs(q, k, v, dt, log_rates, step_bias)), v, skips[:, None].to(v.dtype))


def training_pass(kernel, group, tokens, shape, device="cpu"):
    """Forward and backward in bfloat16, on a rank's `tokens` of one sample. Only ours takes a group."""
    case = selective_case([1], **shape).to(torch.bfloat16, device)
    *per_token, d_out = (x.new_zeros(tokens, *x.shape[1:]) for x in (*case.tokens.values(), case.d_out))
    inputs = [*per_token, *case.weights.values()]
    if kernel == OURS:
        layout = ops.SequenceLayout([tokens * (group.size() if group else 1)], group)
        scan = partial(ops.selective_scan, layout=layout, backend="triton")
    elif kernel == FLA:
        scan = fla_scan
    else:
        scan, inputs = simple_gla, fla_inputs(*inputs[:-1])
    inputs = [x.requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(scan(*inputs), inputs, d_out)


def interpreted_launches(kernel, group, tokens, shape):
    """Each Triton launch's traffic. FLA's needs `import_fla`."""
    one_pass = training_pass(kernel, group, tokens, shape)
    with nullcontext() if kernel == OURS else interpreting_fla(), counting() as launches:
        one_pass()
    return launches
