"""What a CPU engine needs for Nemotron-H: torch versions of SGLang's Mamba-2 kernels, with its names and signatures.

A state is [heads, head size, state size]. Each function handles all the requests of a batch at once.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slimecp.cpu.draft_kernels import convolve_candidates
from slimecp.cpu.sglang_kernels import causal_conv1d_fn_cpu, causal_conv1d_update_cpu, prompt_chunks, require


def serve_mamba() -> None:
    from sglang.srt.layers.attention.mamba import mamba

    # With a draft, a request's new tokens are several candidates, and so have one more axis.
    def convolve(x: Tensor, *rest: Any, **named: Any) -> Tensor:
        return convolve_candidates(x, *rest, **named) if x.ndim == 3 else causal_conv1d_update_cpu(x, *rest, **named)

    def scan(states: Tensor, x: Tensor, *rest: Any, **named: Any) -> None:
        (scan_candidates if x.ndim == 4 else scan_one_token)(states, x, *rest, **named)

    mamba.mamba_chunk_scan_combined, mamba.selective_state_update = scan_prompts, scan
    mamba.causal_conv1d_fn_triton, mamba.causal_conv1d_update_triton = causal_conv1d_fn_cpu, convolve


def widen_router_products() -> None:
    # Nemotron's router asks `torch.mm` for a float32 result, which only a GPU can give.
    product = torch.mm

    def widened(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return product(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype), **options)

    torch.mm = widened  # type: ignore[assignment]


def scan_one_token(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    dt_bias: Tensor,
    state_batch_indices: Tensor,
    out: Tensor,
    **options: Any,
) -> None:
    """x, dt: [requests, H, P]; B, C: [requests, G, N]. The weights come repeated along P and N."""
    _require_plain(**options)
    step, (keys, queries) = F.softplus(dt.float() + dt_bias), _for_each_head(B, C, heads=x.shape[1])
    state = states[state_batch_indices].float().mul_((step * A[..., 0]).exp().unsqueeze(-1))
    state.addcmul_((step * x).unsqueeze(-1), keys.unsqueeze(-2))
    out.copy_((state @ queries.unsqueeze(-1)).squeeze(-1) + D * x.float())
    states[state_batch_indices] = state.to(states.dtype)


def scan_candidates(
    states: Tensor,
    *inputs: Tensor,
    state_batch_indices: Tensor,
    out: Tensor,
    intermediate_states_buffer: Tensor,
    intermediate_state_indices: Tensor,
    **options: Any,
) -> None:
    """For a chain of candidates. It leaves `states` alone, and stores the state after each."""
    x, dt, rates, keys, queries, skips = inputs
    running, own_rows = states[state_batch_indices], torch.arange(len(x))
    for place in range(x.shape[1]):
        one = x[:, place], dt[:, place], rates, keys[:, place], queries[:, place], skips
        scan_one_token(running, *one, state_batch_indices=own_rows, out=out[:, place], **options)
        intermediate_states_buffer[intermediate_state_indices, place] = running


def scan_prompts(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    initial_states: Tensor | None,
    out: Tensor,
    state_dtype: torch.dtype,
    dt_limit: tuple[float, float],
    track_seq_idx: Tensor | None,
    **options: Any,
) -> tuple[None, Tensor, None]:
    """Packed prompts, [1, tokens, heads, ...]. The second result is each request's last state."""
    _require_plain(**options)
    require("Mamba's limits of the step", dt_limit, (0, math.inf))
    require("Mamba's keeping of states inside a prompt", track_seq_idx is not None, False)
    steps, (keys, queries) = F.softplus(dt[0].float() + dt_bias), _for_each_head(B[0], C[0], heads=x.shape[2])
    fresh = initial_states is None
    states = torch.zeros(len(cu_seqlens) - 1, *x.shape[2:], B.shape[-1]) if fresh else initial_states
    assert states is not None
    states = states.to(torch.float32, copy=True)
    for requests, rows, real in prompt_chunks(cu_seqlens.long()):
        # A padding token has a step of zero, so it leaves the state as it is.
        step, state = (steps[rows] * real.unsqueeze(-1)).mT.unsqueeze(-1), states[requests]
        q, k, v = (each[rows].float().transpose(1, 2) for each in (queries, keys, x[0]))
        decay = (step * A[:, None, None]).cumsum(-2)
        total, between = decay[..., -1:, :], (decay - decay.mT).tril_().exp_().tril_()
        result = decay.exp() * (q @ state.mT) + ((q @ k.mT) * between) @ (step * v) + D[:, None, None] * v
        states[requests] = total.exp() * state + (step * v).mT @ (k * (total - decay).exp())
        out[0, rows[real]] = result.transpose(1, 2)[real].to(out.dtype)
    return None, states.to(state_dtype), None


def _require_plain(z: Tensor | None, dt_softplus: bool, **_: Any) -> None:
    require("Mamba's gate inside the scan", z is not None, False)
    require("Mamba's dt_softplus", dt_softplus, True)


def _for_each_head(*by_group: Tensor, heads: int) -> list[Tensor]:
    return [x.float().repeat_interleave(heads // x.shape[1], dim=1) for x in by_group]
