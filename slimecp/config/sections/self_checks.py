"""Flags that make a job check itself, or repeat itself exactly."""

from dataclasses import dataclass

from slimecp.config.flags import flag

_TEMPLATE = "may hold `{role}`, `{rollout_id}` and `{step_id}`"


@dataclass(frozen=True)
class SelfCheckConfig:
    """Self-checks and repeatability"""

    ci_test: bool = flag(False, "Stop the job if it fails one of slime's checks; docs/migration.md lists them.")
    ci_disable_kl_checker: bool = flag(False, "Leave out those that expect a KL of 0.", needs="ci_test")
    ci_train_rollout_logprob_abs_diff_threshold: float = flag(
        0.1, "The largest log-prob gap between trainer and engines that passes.", at_least=0, needs="ci_test"
    )
    ci_save_grad_norm: str | None = flag(None, f"Save each step's gradient norm here; {_TEMPLATE}.", path=True)
    ci_load_grad_norm: str | None = flag(
        None,
        f"Stop the job unless each step's norm is within 0.01 or 1% of the one saved here; {_TEMPLATE}.",
        path=True,
    )
    deterministic_mode: bool = flag(
        False, "Train the same samples to the same bits, more slowly. Sampling has a flag of its own, in SGLang."
    )
