"""Torch versions of the compiled CPU kernels that SGLang calls but its CUDA wheel does not contain.

Names and signatures are SGLang's. Each one handles all the requests of a batch at once.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64
SILU = ("silu", "swish")


def require(what: str, found: object, *implemented: object) -> None:
    """A stand-in must not pass over an option that changes what a GPU would compute."""
    if found not in implemented:
        known = " or ".join(map(repr, implemented))
        raise NotImplementedError(f"an engine on a CPU cannot serve this model: {what} is {found!r}, and not {known}")


def experts_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """Of a `MoeRunnerConfig`."""
    require("the experts' activation", experts.activation, "silu" if experts.is_gated else "relu2")
    require("the experts' apply_router_weight_on_input", experts.apply_router_weight_on_input, False)
    for option in ("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit"):
        require(f"the experts' {option}", getattr(experts, option), None)
    return _swiglu if experts.is_gated else lambda x: x.relu().square()


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def fused_sigmoid_mul_cpu(x: Tensor, gate: Tensor) -> None:
    x.mul_(torch.sigmoid(gate).reshape_as(x))


def fused_gate_sigmoid_mul_add(hidden: Tensor, gate_weight: Tensor, shared: Tensor, out: Tensor) -> None:
    out.addcmul_(torch.sigmoid(hidden @ gate_weight).unsqueeze(-1), shared)


def local_experts(x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, weights: Tensor, options: Any) -> Tensor:
    """choices, weights: [tokens, top_k]. A choice of -1 adds nothing. `options` is a `MoeRunnerConfig`."""
    activate, order = experts_activation(options), choices.flatten().argsort()
    experts, counts = choices.flatten()[order].unique_consecutive(return_counts=True)
    out = torch.zeros(x.shape)
    for expert, picks in zip(experts.tolist(), order.split(counts.tolist()), strict=True):
        if expert >= 0:
            tokens = picks // choices.shape[1]
            result = F.linear(activate(F.linear(x[tokens], gate_up[expert])), down[expert]).float()
            out.index_add_(0, tokens, result * weights.flatten()[picks].unsqueeze(-1))
    return out.to(x.dtype)


def fused_qk_gemma_rmsnorm_cpu(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, head_dim: int
) -> tuple[Tensor, Tensor]:
    def normalize(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x.reshape(-1, head_dim).float(), (head_dim,), weight.float() + 1, eps).to(x.dtype)

    return normalize(q, q_weight), normalize(k, k_weight)


def fused_qk_gemma_rmsnorm_with_gate_cpu(
    q_and_gate: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, head_dim: int, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    q, gate = q_and_gate.reshape(-1, heads, 2, head_dim).unbind(2)
    q, k = fused_qk_gemma_rmsnorm_cpu(q, k, q_weight, k_weight, eps, head_dim)
    return q, k, gate.contiguous()


def fused_rmsnorm_gated_cpu(x: Tensor, weight: Tensor, gate: Tensor, eps: float, activation: str = "silu") -> Tensor:
    opening = (torch.sigmoid if activation == "sigmoid" else F.silu)(gate.float())
    return (F.rms_norm(x.float(), weight.shape, weight.float(), eps) * opening).to(x.dtype)


def fused_qkvzba_split_reshape_cat_contiguous_cpu(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_dim: int, value_dim: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    z_start = 2 * key_heads * key_dim + value_heads * value_dim
    z = qkvz[:, z_start:].reshape(-1, value_heads, value_dim)
    return qkvz[:, :z_start].contiguous(), z, ba[:, :value_heads], ba[:, value_heads:]


def fused_gdn_gating_cpu(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    log_decay = -torch.exp(A_log.float()) * F.softplus(a.float() + dt_bias.float())
    return log_decay.unsqueeze(0), torch.sigmoid(b.float()).unsqueeze(0)


def causal_conv1d_update_cpu(
    x: Tensor, conv_states: Tensor, weight: Tensor, bias: Tensor | None, activation: str, conv_state_indices: Tensor
) -> Tensor:
    """One token per request. x: [requests, C]; conv_states: [slots, C, W - 1]."""
    window = torch.cat([conv_states[conv_state_indices].to(x.dtype), x.unsqueeze(-1)], dim=-1)
    conv_states[conv_state_indices] = window[..., 1:].to(conv_states.dtype)
    return _convolve(window.unbind(-1), weight, bias, activation)


def causal_conv1d_fn_cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    activation: str | None = "silu",
    **_: Any,
) -> Tensor:
    """Packed prompts. x: [C, tokens]. Each request's history is spliced in before its tokens."""
    history = weight.shape[-1] - 1
    bounds = query_start_loc.long()
    shifts = history * torch.arange(len(cache_indices))
    history_rows = (bounds[:-1] + shifts).unsqueeze(1) + torch.arange(history)
    window_starts = torch.arange(x.shape[1]) + shifts.repeat_interleave(bounds.diff())

    stream = x.new_empty(x.shape[1] + history_rows.numel(), x.shape[0])
    states = torch.where(has_initial_state[:, None, None], conv_states[cache_indices], 0)
    stream[history_rows] = states.mT.to(x.dtype)
    stream[window_starts + history] = x.T
    conv_states[cache_indices] = stream[history_rows + bounds.diff().unsqueeze(1)].mT.to(conv_states.dtype)
    taps = tuple(stream[tap : len(stream) - history + tap] for tap in range(history + 1))
    return _convolve(taps, weight, bias, activation)[window_starts].T


def _convolve(taps: tuple[Tensor, ...], weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    require("the convolution's activation", activation, *SILU)
    weights = weight.float().T.contiguous()
    out = taps[0] * weights[0]
    for tap, tap_weight in zip(taps[1:], weights[1:], strict=True):
        out.addcmul_(tap, tap_weight)
    return F.silu(out if bias is None else out + bias).to(taps[0].dtype)


def fused_sigmoid_gating_delta_rule_update_cpu(
    *,
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    **_: Any,
) -> Tensor:
    """One token per request. q, k: [1, requests, Hk, Dk]; v: [1, requests, Hv, Dv]; states: [slots, Hv, Dv, Dk]."""
    log_decay, beta = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    queries, keys = unit_queries_and_keys(q[0], k[0], v.shape[2])
    state = initial_state_source[initial_state_indices].float().mul_(log_decay[0].exp()[..., None, None])
    # Both reads of the state share one product; the query's is then corrected for the update.
    recalled, out = (torch.stack([keys, queries], dim=-2) @ state.mT).unbind(-2)
    update = (v[0] - recalled) * beta[0].unsqueeze(-1)
    state.addcmul_(update.unsqueeze(-1), keys.unsqueeze(-2))
    initial_state_source[initial_state_indices] = state.to(initial_state_source.dtype)
    return (out + update * (queries * keys).sum(-1, keepdim=True)).to(v.dtype).unsqueeze(0)


def chunk_gated_delta_rule_cpu(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    **_: Any,
) -> tuple[Tensor, None, None]:
    """Packed prompts, [1, tokens, heads, ...]. The n-th chunks of all requests are computed together."""
    queries, keys = unit_queries_and_keys(q[0], k[0], v.shape[2])
    states = initial_state[initial_state_indices].float()
    out = torch.empty(v.shape[1:], dtype=v.dtype)
    for requests, rows, real in prompt_chunks(cu_seqlens.long()):
        # A padding token has no decay and writes nothing, so it leaves the state as it is.
        log_decay, strength = ((x[0][rows] * real.unsqueeze(-1)).mT.unsqueeze(-1) for x in (g, beta))
        chunk_q, chunk_k, chunk_v = (x[rows].float().transpose(1, 2) for x in (queries, keys, v[0]))
        chunk_out, states[requests] = _delta_chunk(chunk_q, chunk_k, chunk_v, log_decay, strength, states[requests])
        out[rows[real]] = chunk_out.transpose(1, 2)[real].to(v.dtype)
    initial_state[initial_state_indices] = states.to(initial_state.dtype)
    return out.unsqueeze(0), None, None


def prompt_chunks(bounds: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields the requests that reach a chunk, their token rows [requests, chunk], and which of those are real."""
    lengths = bounds.diff()
    longest = int(lengths.max())
    for start in range(0, longest, _CHUNK):
        requests = torch.nonzero(lengths > start)[:, 0]
        offsets = torch.arange(start, min(start + _CHUNK, longest))
        real = offsets < lengths[requests].unsqueeze(1)
        yield requests, bounds[requests].unsqueeze(1) + offsets * real, real


def _delta_chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """q, k, v: [requests, heads, chunk, D]; g, beta: [requests, heads, chunk, 1]; state: [requests, heads, Dv, Dk]."""
    decay = g.cumsum(-2)
    between = (decay - decay.mT).tril_().exp_().tril_()
    residual = beta * (v - decay.exp() * (k @ state.mT))
    updates = torch.linalg.solve_triangular(beta * (k @ k.mT) * between, residual, upper=False, unitriangular=True)
    out = decay.exp() * (q @ state.mT) + ((q @ k.mT) * between) @ updates
    total = decay[..., -1:, :]
    return out, total.exp() * state + updates.mT @ (k * (total - decay).exp())


def unit_queries_and_keys(q: Tensor, k: Tensor, value_heads: int) -> tuple[Tensor, Tensor]:
    def unit(x: Tensor) -> Tensor:
        x = x.float()
        x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(value_heads // x.shape[1], dim=1)

    return unit(q) * q.shape[-1] ** -0.5, unit(k)


# The kernels that SGLang looks up in `torch.ops.sgl_kernel` or `sgl_kernel.mamba`.
COMPILED_KERNELS = (
    causal_conv1d_fn_cpu,
    causal_conv1d_update_cpu,
    chunk_gated_delta_rule_cpu,
    fused_gdn_gating_cpu,
    fused_qk_gemma_rmsnorm_cpu,
    fused_qk_gemma_rmsnorm_with_gate_cpu,
    fused_qkvzba_split_reshape_cat_contiguous_cpu,
    fused_sigmoid_gating_delta_rule_update_cpu,
    fused_sigmoid_mul_cpu,
)
