"""Token-by-token definitions of the ops, for one sample. Tests run them in float64."""

import torch
import torch.nn.functional as F


def delta_rule(q, k, v, g, beta):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q * q.shape[-1] ** -0.5, k))
    state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2])
    outputs = []
    for q_t, k_t, v_t, g_t, beta_t in zip(q, k, v, g, beta, strict=True):
        state = state * g_t.exp()[:, None, None]
        update = beta_t[:, None] * (v_t - (state * k_t[:, :, None]).sum(1))
        state = state + k_t[:, :, None] * update[:, None, :]
        outputs.append((state * q_t[:, :, None]).sum(1))
    return torch.stack(outputs)


def convolution(x, weight, bias=None):
    padded = F.pad(x.T, (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).T


def attention(q, k, v, scale=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (scale or q.shape[-1] ** -0.5)
    future = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).triu(1)
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


def gated_norm(x, gate, weight, activation="silu"):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight * getattr(F, activation)(gate)


def retention(q, k, v, log_decay):
    state, outputs = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for q_t, k_t, v_t in zip(q, k, v, strict=True):
        state = state * log_decay.to(v).exp()[:, None, None] + k_t[:, :, None] * v_t[:, None, :]
        outputs.append((q_t[:, None, :] @ state)[:, 0])
    return torch.stack(outputs)
