"""Pieces for the trainer-side hooks, which get whole responses at every CP size."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

type _Corrected = tuple[Tensor, list[Tensor], dict[str, Tensor]]


def vanilla_tis_function(
    args: Namespace,
    *,
    pg_loss: Tensor,
    train_log_probs: list[Tensor],
    rollout_log_probs: list[Tensor],
    loss_masks: list[Tensor],
    **kwargs: Any,
) -> _Corrected:
    """Weighs each token by the trainer's probability over the engine's, clamped to --tis-clip-low and --tis-clip."""
    ratio = _ratio(train_log_probs, rollout_log_probs)
    return _weighted(pg_loss, loss_masks, ratio, ratio.clamp(args.tis_clip_low, args.tis_clip))


def icepop_function(
    args: Namespace,
    *,
    pg_loss: Tensor,
    train_log_probs: list[Tensor],
    rollout_log_probs: list[Tensor],
    loss_masks: list[Tensor],
    **kwargs: Any,
) -> _Corrected:
    """The same ratio, but a token outside those bounds gets the weight 0."""
    ratio = _ratio(train_log_probs, rollout_log_probs)
    inside = (ratio >= args.tis_clip_low) & (ratio <= args.tis_clip)
    return _weighted(pg_loss, loss_masks, ratio, torch.where(inside, ratio, 0))


def get_sum_of_sample_mean(
    total_lengths: Sequence[int],
    response_lengths: Sequence[int],
    loss_masks: Sequence[Tensor],
    sample_denoms: Sequence[Any] | Tensor | None = None,
    calculate_per_token_loss: bool = False,
) -> Callable[[Tensor], Tensor]:
    """`sample_denoms` stand in for the masks' sums, which siblings pool."""
    divisors = [mask.sum() for mask in loss_masks] if sample_denoms is None else sample_denoms

    def reduce(values: Tensor) -> Tensor:
        parts = zip(values.split(list(response_lengths)), loss_masks, strict=True)
        sums = torch.stack([torch.where(mask.bool(), part * mask, 0).sum() for part, mask in parts])
        if calculate_per_token_loss:
            return sums.sum()
        return (sums / torch.stack([torch.as_tensor(each).to(sums.device) for each in divisors]).clamp(min=1)).sum()

    return reduce


def _ratio(train_log_probs: list[Tensor], rollout_log_probs: list[Tensor]) -> Tensor:
    return (torch.cat(train_log_probs) - torch.cat(rollout_log_probs)).detach().exp()


def _weighted(pg_loss: Tensor, masks: list[Tensor], ratio: Tensor, weights: Tensor) -> _Corrected:
    metrics = {"tis": ratio, "tis_abs": (ratio - 1).abs(), "tis_clipfrac": (weights != ratio).float()}
    return pg_loss * weights, masks, metrics
