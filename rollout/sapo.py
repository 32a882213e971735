"""SAPO (arXiv 2511.20347) as a loss of your own: a smooth gate on the ratio, in place of PPO's clip.

--loss-type custom_loss --custom-loss-function-path rollout.sapo.loss --max-tokens-per-gpu N
"""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from slime.backends.megatron_utils.loss import get_log_probs_and_entropy
from torch import Tensor

TAU_POSITIVE, TAU_NEGATIVE = 1.0, 1.05  # the gate closes faster where the advantage is negative


def loss(
    args: Namespace, batch: dict[str, Any], logits: Tensor, sum_of_sample_mean: Callable[[Tensor], Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    samples = {key: batch[key] for key in ("unconcat_tokens", "total_lengths", "response_lengths")}
    _, scores = get_log_probs_and_entropy(logits, args=args, **samples)
    ratio = (torch.cat(scores["log_probs"]) - torch.cat(batch["log_probs"])).exp()
    advantages = torch.cat(batch["advantages"])
    tau = torch.where(advantages > 0, TAU_POSITIVE, TAU_NEGATIVE)
    gate = torch.sigmoid(tau * (ratio - 1)) * 4 / tau
    return sum_of_sample_mean(-gate * advantages), {"sapo_ratio": sum_of_sample_mean(ratio).detach()}
