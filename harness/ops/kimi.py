"""KDA: its definition, random inputs, and the same work done by FLA."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F

from harness.ops.cases import Case
from harness.ops.fla_stand_in import interpreting_fla
from harness.ops.traffic import counting
from slimecp import ops

HEADS_AT_TP2, DIM = 16, 128  # Kimi Linear 48B-A3B
OURS, FLA = "slimecp", "FLA"


def definition(q, k, v, a, b, log_rates, step_bias):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decays = (-log_rates.exp()[:, None] * F.softplus(a + step_bias, threshold=50)).exp()
    state, outputs = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for q_t, k_t, v_t, decay, beta in zip(q * q.shape[-1] ** -0.5, k, v, decays, b.sigmoid(), strict=True):
        state = state * decay[:, :, None]
        state = state + k_t[:, :, None] * (beta[:, None, None] * (v_t[:, None] - k_t[:, None] @ state))
        outputs.append((q_t[:, None] @ state)[:, 0])
    return torch.stack(outputs)


def kimi_case(lengths, heads=2, key_dim=16, value_dim=24, rates=(1e-3, 0.3), seed=0):
    """Heads range between the two rates. The first hardly forgets, and writes are weak, so that a lost state shows."""
    normal, total = partial(torch.randn, generator=torch.Generator().manual_seed(seed)), sum(lengths)
    tokens = {name: normal(total, heads, value_dim if name == "v" else key_dim) for name in "qkva"}
    tokens["b"] = 2 * normal(total, heads) - 2
    log_rates = torch.linspace(*torch.tensor(rates).log(), heads)
    weights = {"log_rates": log_rates, "step_bias": 2 * normal(heads, key_dim) - 1}
    return Case(lengths, tokens, normal(total, heads, value_dim), definition, ops.kimi_delta_rule, weights)


def fla_scan(q, k, v, a, b, log_rates, step_bias, **options):
    """With all that FLA can fuse."""
    from fla.ops.kda import chunk_kda

    fused = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
    batched = (x[None] for x in (q, k, v, a, b))
    return chunk_kda(*batched, A_log=log_rates, dt_bias=step_bias.flatten(), **fused, **options)[0].squeeze(0)


def layer_inputs(tokens, heads, dim=DIM, device="cpu"):
    """Zeros in the model's dtypes, and then the output's gradient."""
    zeros = partial(torch.zeros, dtype=torch.bfloat16, device=device, requires_grad=True)
    weights = zeros(heads, dtype=torch.float32), zeros(heads, dim, dtype=torch.float32)
    per_token = *(zeros(tokens, heads, dim) for _ in "qkva"), zeros(tokens, heads)
    return [*per_token, *weights], zeros(tokens, heads, dim, requires_grad=False)


def training_pass(kernel, group, tokens, heads, device="cpu", span_limit=None):
    """Forward and backward, on a rank's `tokens` of one sample."""
    (inputs, d_out), length = layer_inputs(tokens, heads, device=device), tokens * (group.size() if group else 1)
    if kernel == OURS:
        layout = ops.SequenceLayout([length], group)
        layout.span_limit = span_limit
        scan = partial(ops.kimi_delta_rule, layout=layout, backend="triton")
    elif group:
        from fla.ops.cp import build_cp_context

        edges = torch.tensor([0, length])
        scan = partial(
            fla_scan, cp_context=build_cp_context(edges.to(device), group, cu_seqlens_cpu=edges, layout="zigzag")
        )
    else:
        scan = fla_scan
    return lambda: torch.autograd.grad(scan(*inputs), inputs, d_out)


def interpreted_launches(kernel, group, tokens, heads, span_limit=None):
    """Each Triton launch's traffic. FLA's needs `import_fla`."""
    one_pass = training_pass(kernel, group, tokens, heads, span_limit=span_limit)
    with nullcontext() if kernel == OURS else interpreting_fla(), counting() as launches:
        one_pass()
    return launches
