"""Per-token advantages from each sequence's reward, which packing has already normalised within its group."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from slimecp.config.sections.training import AlgorithmConfig
from slimecp.losses.kl import estimate_kl
from slimecp.losses.responses import Response


def reward_side_kl(response: Response, coefficient: float, estimator: str) -> Tensor:
    if coefficient == 0 or response.old_log_probs is None or response.ref_log_probs is None:
        return torch.zeros(1).expand(len(response.mask))
    kl = estimate_kl(response.old_log_probs, response.ref_log_probs, estimator)
    return kl.masked_fill(~response.mask, 0)


def assign_advantages(responses: Sequence[Response], algorithm: AlgorithmConfig) -> None:
    for response in responses:
        reward = response.sequence.reward
        penalty = algorithm.kl_coef * reward_side_kl(response, algorithm.kl_coef, algorithm.kl_loss_type)
        if algorithm.use_critic or algorithm.advantage_estimator == "reinforce_plus_plus":
            advantages = _credit(response, penalty, algorithm)
        elif algorithm.advantage_estimator == "reinforce_plus_plus_baseline":
            advantages = reward - penalty
        else:
            advantages = torch.tensor([float(reward)]).expand(len(response.mask))
        response.advantages = advantages
        response.returns = advantages if response.values is None else advantages + response.values


def _credit(response: Response, penalty: Tensor, algorithm: AlgorithmConfig) -> Tensor:
    """Only the policy's own tokens are steps, so credit does not decay over a tool's output."""
    rewards, advantages = -penalty[response.mask], torch.zeros(len(response.mask))
    rewards[-1:] += response.sequence.reward
    if algorithm.use_critic:
        assert response.values is not None
        values = response.values[response.mask]
        advantages[response.mask] = generalized_advantages(rewards, values, algorithm.gamma, algorithm.lambd)
    else:
        advantages[response.mask] = _discounted_sums(rewards, algorithm.gamma)
    return advantages


def generalized_advantages(rewards: Tensor, values: Tensor, gamma: float, lambd: float) -> Tensor:
    """GAE, with nothing to come after the last token."""
    errors = rewards.double() - values
    errors[:-1] += gamma * values[1:].double()
    return _discounted_sums(errors, gamma * lambd)


def teacher_kl(response: Response) -> Tensor:
    """Each sampled token's estimate of the reverse KL, KL(student || teacher)."""
    assert response.old_log_probs is not None and response.teacher_log_probs is not None
    return (response.old_log_probs - response.teacher_log_probs).masked_fill(~response.mask, 0)


def subtract_teacher_kl(responses: Sequence[Response], coefficient: float) -> None:
    for response in responses:
        assert response.advantages is not None
        response.advantages = response.advantages - coefficient * teacher_kl(response)


def whiten_advantages(responses: Sequence[Response], group: dist.ProcessGroup | None, device: torch.device) -> None:
    """Over the unmasked tokens of the whole rollout. `group` holds the data-parallel ranks, which share it."""
    moments = torch.zeros(3, dtype=torch.float64)
    for response in responses:
        assert response.advantages is not None
        values = response.advantages[response.mask].double()
        moments += torch.stack([values.new_tensor(len(values)), values.sum(), values.square().sum()])
    moments = moments.to(device)
    if group is not None:
        dist.all_reduce(moments, group=group)
    count, total, squares = moments.tolist()
    mean = total / max(count, 1)
    variance = max(squares - total * mean, 0) / max(count - 1, 1)
    for response in responses:
        assert response.advantages is not None
        response.advantages = (response.advantages - mean) / (variance + 1e-8) ** 0.5


def _discounted_sums(rewards: Tensor, gamma: float) -> Tensor:
    """out[t] = Σ gamma^k rewards[t + k], by doubling the horizon, which never divides by a power of gamma."""
    sums, horizon = rewards.double(), 1
    while horizon < len(sums):
        sums[:-horizon] += gamma**horizon * sums[horizon:]
        horizon *= 2
    return sums.float()
