"""The policy-gradient and supervised losses of one micro-batch, before the step's divisor."""

import torch
from torch import Tensor

from slimecp.config.sections.training import AlgorithmConfig
from slimecp.losses.hooks import LossHooks, Metrics
from slimecp.losses.kl import estimate_kl
from slimecp.losses.responses import ResponseBatch

LOG_PROB_GAP = "train_rollout_logprob_abs_diff"


def sft_loss(batch: ResponseBatch, log_probs: Tensor) -> tuple[Tensor, Metrics]:
    loss = batch.total(-log_probs)
    return loss, {"loss": loss}


def policy_loss(
    batch: ResponseBatch, log_probs: Tensor, entropy: Tensor, algorithm: AlgorithmConfig, hooks: LossHooks
) -> tuple[Tensor, Metrics]:
    log_probs = log_probs.masked_fill(~batch.mask, 0)
    advantages, old = batch.joined("advantages"), batch.joined("old_log_probs")
    assert advantages is not None
    old = log_probs.detach() if old is None else old
    log_ratio = log_probs - old
    surrogate_log_ratio = batch.response_means(log_ratio) if algorithm.advantage_estimator == "gspo" else log_ratio
    losses, clipped = _surrogate(surrogate_log_ratio.exp(), log_probs, advantages, algorithm)
    per_token = {"pg_clipfrac": clipped, "ppo_kl": -surrogate_log_ratio}

    # What corrects or rejects tokens is measured over all that it was shown, and the rest over those that are kept.
    corrections: Metrics = {}
    if algorithm.use_opsm:
        dropped = (advantages < 0) & (batch.response_means(-log_ratio.detach()) > algorithm.opsm_delta)
        losses = losses.masked_fill(dropped, 0)
        corrections["opsm_clipfrac"] = dropped

    engine, mask = batch.joined("rollout_log_probs"), batch.mask
    trainer = batch.joined("trainer_log_probs") if algorithm.use_rollout_logprobs else old
    trainer = log_probs.detach() if trainer is None else trainer
    mismatch = None
    if engine is not None:
        known = batch.spread([response.rollout_log_probs is not None for response in batch.responses])
        mismatch = (trainer - engine) * known
        per_token[LOG_PROB_GAP] = mismatch.abs()
    if algorithm.use_tis or algorithm.get_mismatch_metrics or algorithm.correct_mismatch:
        if hooks.mismatch and not algorithm.correct_mismatch:
            losses, mask, mismatch_metrics = hooks.mismatch(batch, losses, trainer)
        else:
            mismatch = torch.zeros_like(trainer) if mismatch is None else mismatch
            losses, mismatch_metrics = _truncated_importance_sampling(losses, mismatch, algorithm)
        corrections |= mismatch_metrics | {"ois": surrogate_log_ratio.exp()}

    pg_loss = hooks.reduce_policy_loss(batch, losses, mask) if hooks.reduce_policy_loss else batch.total(losses, mask)
    metrics = {"pg_loss": pg_loss, "entropy_loss": batch.total(entropy, mask)}
    loss = pg_loss
    if algorithm.entropy_coef:
        loss = loss - algorithm.entropy_coef * metrics["entropy_loss"]
    if algorithm.use_kl_loss:
        reference = batch.joined("ref_log_probs")
        assert reference is not None
        ratio = log_ratio.exp() if algorithm.use_unbiased_kl else None
        metrics["kl_loss"] = batch.total(estimate_kl(log_probs, reference, algorithm.kl_loss_type, ratio), mask)
        if algorithm.kl_loss_coef:
            loss = loss + algorithm.kl_loss_coef * metrics["kl_loss"]
    metrics |= {name: batch.total(values.detach().float(), mask) for name, values in per_token.items()}
    metrics |= {name: batch.total(values.detach().float()) for name, values in corrections.items()}
    return loss, {"loss": loss} | metrics


def _surrogate(
    ratio: Tensor, log_probs: Tensor, advantages: Tensor, algorithm: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Per-token losses, and which tokens were clipped."""
    bounded = ratio.clamp(1 - algorithm.eps_clip, 1 + algorithm.eps_clip_high)
    if algorithm.advantage_estimator == "cispo":
        return -bounded.detach() * advantages * log_probs, bounded != ratio
    plain, pessimistic = -ratio * advantages, -bounded * advantages
    losses = torch.maximum(plain, pessimistic)
    if algorithm.eps_clip_c is not None:
        losses = torch.where(advantages < 0, torch.minimum(losses, -algorithm.eps_clip_c * advantages), losses)
    return losses, pessimistic > plain


def _truncated_importance_sampling(
    losses: Tensor, log_ratio: Tensor, algorithm: AlgorithmConfig
) -> tuple[Tensor, Metrics]:
    ratio = log_ratio.exp()
    weights = ratio.clamp(algorithm.tis_clip_low, algorithm.tis_clip)
    return losses * weights, {"tis": ratio, "tis_abs": (ratio - 1).abs(), "tis_clipfrac": weights != ratio}
