"""Per-token estimators of KL(policy || reference)."""

from torch import Tensor


def estimate_kl(log_probs: Tensor, ref_log_probs: Tensor, estimator: str, ratio: Tensor | None = None) -> Tensor:
    """`ratio`, the policy over the one that sampled, makes the estimate unbiased."""
    difference = log_probs - ref_log_probs
    if estimator == "k1":
        kl = difference
    elif estimator == "k2":
        kl = difference.square() / 2
    else:
        kl = (-difference).expm1() + difference
    if ratio is not None:
        kl = kl * ratio
    return kl.clamp(-10, 10) if estimator == "low_var_kl" else kl
