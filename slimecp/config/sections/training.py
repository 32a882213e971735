"""The objective and the optimizer."""

from dataclasses import dataclass
from typing import Literal

from slimecp.config.flags import flag


@dataclass(frozen=True)
class AlgorithmConfig:
    """Algorithm"""

    loss_type: Literal["policy_loss", "sft_loss", "custom_loss"] = flag("policy_loss", "The objective.")
    advantage_estimator: Literal[
        "grpo", "gspo", "cispo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "ppo"
    ] = flag("grpo", "How rewards become advantages. `ppo` trains a critic.")
    compute_advantages_and_returns: bool = flag(
        True, "Skip advantages and the log-prob passes, as SFT does.", name="--disable-compute-advantages-and-returns"
    )
    rewards_normalization: bool = flag(True, "Keep rewards as they are.", name="--disable-rewards-normalization")
    grpo_std_normalization: bool = flag(
        True, "Do not divide rewards by their group's deviation.", name="--disable-grpo-std-normalization"
    )
    normalize_advantages: bool = flag(False, "Whiten advantages over the rollout's tokens.")
    gamma: float = flag(1.0, "Discount of reinforce_plus_plus and ppo.", at_least=0, at_most=1)
    eps_clip: float = flag(0.2, "The ratio is clipped below at 1 minus this.", at_least=0)
    eps_clip_high: float = flag(None, "And above at 1 plus this.", derived="--eps-clip", at_least=0)
    eps_clip_c: float | None = flag(None, "Dual-clip bound for negative advantages.", above=1)
    use_kl_loss: bool = flag(False, "Add KL from the reference model to the loss.")
    kl_loss_coef: float = flag(0.0, "Its weight.", at_least=0, needs="use_kl_loss")
    kl_coef: float = flag(0.0, "Weight of KL in the reward, for ppo and the REINFORCE++ estimators.", at_least=0)
    kl_loss_type: Literal["k1", "k2", "k3", "low_var_kl"] = flag("k1", "KL estimator.")
    use_unbiased_kl: bool = flag(False, "Weight the KL loss by the importance ratio.", needs="use_kl_loss")
    ref_update_interval: int | None = flag(None, "Rollouts between copies of the actor to the reference.", at_least=1)
    entropy_coef: float = flag(0.0, "Weight of the entropy bonus.")
    calculate_per_token_loss: bool = flag(False, "Average over tokens instead of samples.")
    use_rollout_logprobs: bool = flag(False, "Take the old policy's log-probs from the engine.")
    use_tis: bool = flag(False, "Truncated importance sampling against the engine's log-probs.")
    correct_mismatch: bool = flag(
        None,
        "The same for the samples that have the engine's log-probs, unless one of the two flags above chose a way.",
        derived="on with FP8 in the engines, or where samples can come from older weights",
        negatable=True,
    )
    tis_clip: float = flag(2.0, "Upper bound of its weight.", above=0)
    tis_clip_low: float = flag(0.0, "Lower bound of its weight.", at_least=0)
    get_mismatch_metrics: bool = flag(False, "Log the metrics of --custom-tis-function-path.")
    use_opsm: bool = flag(False, "Mask off-policy sequences with a negative advantage.")
    opsm_delta: float = flag(1e-4, "Mean log-ratio above which a sequence is off-policy.", needs="use_opsm")
    lambd: float = flag(1.0, "GAE's lambda, under ppo.", at_least=0, at_most=1)
    value_clip: float = flag(0.2, "How far the critic's values may move in one rollout and still gain.", at_least=0)

    @property
    def use_critic(self) -> bool:
        return self.advantage_estimator == "ppo"

    @property
    def needs_reference(self) -> bool:
        return self.use_kl_loss or self.kl_coef != 0


@dataclass(frozen=True)
class OptimizerConfig:
    """Optimizer"""

    optimizer: Literal["adam"] = flag("adam", "AdamW, with its state sharded over DP x CP.")
    lr: float = flag(1e-6, "Peak learning rate.", at_least=0)
    min_lr: float = flag(0.0, "Learning rate after decay.", at_least=0)
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = flag(
        "linear", "Schedule after warm-up."
    )
    lr_decay_iters: int = flag(None, "Steps until the schedule ends.", derived="all steps", at_least=1)
    lr_warmup_iters: int = flag(0, "Steps of linear warm-up.", at_least=0)
    lr_warmup_fraction: float | None = flag(None, "The same, as a share of the schedule.", at_least=0, below=1)
    lr_warmup_init: float = flag(0.0, "Learning rate at which warm-up starts.", at_least=0)
    lr_wsd_decay_iters: int | None = flag(None, "Steps of the final decay of WSD.", at_least=1)
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = flag(
        "exponential", "Shape of that decay.", needs="lr_wsd_decay_iters"
    )
    weight_decay: float = flag(0.01, "Decoupled decay; not applied to biases or 1-D tensors.", at_least=0)
    clip_grad: float = flag(1.0, "Largest global gradient norm; 0 is off.", at_least=0)
    reset_optimizer_states: bool = flag(False, "Zero Adam's moments and step count before each rollout's training.")
    adam_beta1: float = flag(0.9, "Decay of the first moment.", at_least=0, below=1)
    adam_beta2: float = flag(0.999, "Decay of the second moment.", at_least=0, below=1)
    adam_eps: float = flag(1e-8, "Added to the denominator.", above=0)
    freeze_params_name_list: tuple[str, ...] | None = flag(
        None, "Regular expressions: parameters whose Megatron names match one are not trained."
    )
    only_train_params_name_list: tuple[str, ...] | None = flag(None, "The same, but only those are trained.")
    optimizer_cpu_offload: bool = flag(False, "Keep Adam's state on the host.")
    use_precision_aware_optimizer: bool = flag(False, "Allow 16-bit moments.")
    exp_avg_dtype: Literal["fp32", "bf16"] = flag(
        None, "Type of the first moment.", derived="bf16 if precision-aware and not offloaded, else fp32"
    )
    exp_avg_sq_dtype: Literal["fp32", "bf16"] = flag(None, "Type of the second moment.", derived="as the first")

    @property
    def warmup_steps(self) -> float:
        if self.lr_warmup_fraction is not None:
            return self.lr_warmup_fraction * self.lr_decay_iters
        return self.lr_warmup_iters
