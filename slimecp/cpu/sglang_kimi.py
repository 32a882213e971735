"""What a CPU engine needs for Kimi Linear: KDA's recurrence in torch, with SGLang's names and signatures."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slimecp.cpu.sglang_kernels import causal_conv1d_fn_cpu, require, unit_queries_and_keys


def serve_kda() -> None:
    from sglang.srt.layers.attention.linear import kda_backend

    def extend(_: Any, g: Tensor, beta: Tensor, beta_is_raw: bool, **named: Any) -> Tensor:
        require("KDA's beta_is_raw", beta_is_raw, True)
        require("KDA's keeping of states inside a prompt", bool(named["return_intermediate_states"]), False)
        return scan(a=g, b=beta, **named)

    kda_backend.KDAKernelDispatcher.extend = extend
    kda_backend.KDAKernelDispatcher.decode = lambda _, **named: scan(**named)
    kda_backend.causal_conv1d_fn = causal_conv1d_fn_cpu


def scan(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    lower_bound: float | None,
    **_: Any,
) -> Tensor:
    """Packed tokens, [1, tokens, heads, ...]; states: [slots, heads, Dv, Dk]. All requests' n-th tokens go together."""
    require("KDA's lower_bound", lower_bound, None)
    queries, keys = unit_queries_and_keys(q[0], k[0], v.shape[2])
    steps = F.softplus(a.reshape(keys.shape).float() + dt_bias.view(keys.shape[1:]))
    decays, betas = (-A_log.view(-1, 1).exp() * steps).exp(), b.reshape(*keys.shape[:2], 1).float().sigmoid()
    starts, lengths = query_start_loc[:-1].long(), query_start_loc.diff()
    states, out = ssm_states[cache_indices].float(), torch.empty(v.shape[1:], dtype=v.dtype)
    for place in range(int(lengths.max())):
        requests = torch.nonzero(lengths > place)[:, 0]
        rows = starts[requests] + place
        state, key = states[requests].mul_(decays[rows].unsqueeze(-2)), keys[rows].unsqueeze(-2)
        update = betas[rows] * (v[0, rows] - (state * key).sum(-1))
        states[requests] = state.addcmul_(update.unsqueeze(-1), key)
        out[rows] = (state @ queries[rows].unsqueeze(-1)).squeeze(-1).to(v.dtype)
    ssm_states[cache_indices] = states.to(ssm_states.dtype)
    return out.unsqueeze(0)
