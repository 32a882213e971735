"""A PPO critic written straight from its definition, on transformers. It shares no code with slimecp."""

from dataclasses import dataclass

import torch

from harness import oracle
from harness.models import load_reference


@dataclass
class CriticOutcome:
    losses: list[float]
    grad_norms: list[float]
    weights: dict[str, torch.Tensor]
    values: list[torch.Tensor]  # before the updates
    advantages: list[torch.Tensor]


def gae(rewards, values, gamma, lambd, mask=None):
    """A masked token is no step."""
    advantages, following, next_value = torch.zeros(len(rewards)), 0.0, 0.0
    for t, (reward, value) in reversed(list(enumerate(zip(rewards.tolist(), values.tolist(), strict=True)))):
        if mask is None or mask[t]:
            advantages[t] = following = reward + gamma * next_value - value + gamma * lambd * following
            next_value = value
    return advantages


def token_rewards(folder, reference, sequences, kl_coef):
    """The k1 penalty on every scored token, and the sample's reward on the last of them."""
    rewards = []
    for each, old, ref in zip(
        sequences, *(oracle.log_probs_of(f, sequences) for f in (folder, reference)), strict=True
    ):
        rewards.append(-kl_coef * (old - ref) * torch.tensor(each.loss_mask))
        rewards[-1][each.loss_mask.nonzero()[0][-1:]] += each.reward
    return rewards


def train_critic(folder, head, steps, rewards, *, lr, gamma, lambd, clip):
    """One rollout. `head` is the value head's first weight, and the tokens' `rewards` go by the sequences' index."""
    model = load_reference(folder)
    model.lm_head = torch.nn.Linear(head.shape[1], 1)
    model.lm_head.load_state_dict({"weight": head, "bias": torch.zeros(1)})
    trained, optimizer = oracle.adamw(model, lr)

    def values_of(sequence):
        tokens = torch.tensor(sequence.tokens).long()[None]
        return model(input_ids=tokens, use_cache=False).logits[0, sequence.prompt_length - 1 : -1, 0]

    with torch.no_grad():
        old = [values_of(sequence) for step in steps for sequence in step]
    masks = [sequence.loss_mask for step in steps for sequence in step]
    advantages = [gae(each, values, gamma, lambd, mask) for each, values, mask in zip(rewards, old, masks, strict=True)]
    outcome = CriticOutcome([], [], {}, old, advantages)
    for step in steps:
        losses = []
        for sequence in step:
            before, values = old[sequence.index], values_of(sequence)
            returns = advantages[sequence.index] + before
            clipped = torch.clamp(values, before - clip, before + clip)
            losses.append(torch.max((values - returns) ** 2, (clipped - returns) ** 2))
        loss = oracle.mean_of_samples(losses, step)
        optimizer.zero_grad()
        loss.backward()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(torch.nn.utils.clip_grad_norm_(trained, oracle.CLIP).item())
        optimizer.step()
    outcome.weights = {
        name.replace("lm_head", "output_layer"): each for name, each in oracle.text_weights(model).items()
    }
    return outcome
