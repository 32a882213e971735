"""The delta rule on one rank of a context-parallel group: ours, and FLA's own in each of its two layouts."""

from functools import partial

import torch

from harness.ops.traffic import counting
from slimecp.ops import SequenceLayout, gated_delta_rule

OURS = "slimecp"
FLA_LAYOUTS = {"FLA, zigzag": "zigzag", "FLA, contiguous": "contiguous"}  # the first is also our layout
DIM = 128


def training_pass(kernel, group, tokens, heads, device="cpu", span_limit=None):
    """Forward and backward in bfloat16, on a rank's `tokens` of one sample. `heads` are those of keys and of values."""
    key_heads, value_heads = heads
    zeros = partial(torch.zeros, tokens, dtype=torch.bfloat16, device=device)
    d_out, decays = zeros(value_heads, DIM), zeros(value_heads, dtype=torch.float32)
    tensors = zeros(key_heads, DIM), zeros(key_heads, DIM), zeros(value_heads, DIM), decays, zeros(value_heads)
    inputs, length = [x.requires_grad_() for x in tensors], tokens * group.size()
    if kernel == OURS:
        layout = SequenceLayout([length], group)
        layout.span_limit = span_limit
        return lambda: torch.autograd.grad(gated_delta_rule(*inputs, layout, "triton"), inputs, d_out)

    from fla.ops.cp import build_cp_context
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    edges = torch.tensor([0, length])
    context = build_cp_context(edges.to(device), group, cu_seqlens_cpu=edges, layout=FLA_LAYOUTS[kernel])
    theirs = partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True, cp_context=context)
    batched = [x.detach()[None].requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(theirs(*batched)[0], batched, d_out[None])


def interpreted_launches(kernel, group, tokens, heads, span_limit=None):
    """Each Triton launch's traffic. FLA's needs `interpreting_fla`."""
    one_pass = training_pass(kernel, group, tokens, heads, span_limit=span_limit)
    with counting() as launches:
        one_pass()
    return launches
