"""One flag set for each estimator and loss option."""

_WHITENED = "--normalize-advantages --kl-coef 0.3"
ALGORITHMS = {
    "grpo": "--eps-clip 0.1 --eps-clip-high 0.3 --entropy-coef 0.05",
    "per_token": "--calculate-per-token-loss --entropy-coef 0.05",
    "gspo": "--advantage-estimator gspo --eps-clip 0.03",
    "cispo": "--advantage-estimator cispo --eps-clip 0.1 --eps-clip-high 0.2",
    "dual_clip": "--eps-clip-c 1.3",
    "whitened": "--normalize-advantages",
    "reinforce": f"--advantage-estimator reinforce_plus_plus {_WHITENED} --gamma 0.9 --kl-loss-type k2",
    "reinforce_baseline": f"--advantage-estimator reinforce_plus_plus_baseline {_WHITENED}",
    "k1": "--use-kl-loss --kl-loss-coef 0.2 --kl-loss-type k1",
    "k2": "--use-kl-loss --kl-loss-coef 0.2 --kl-loss-type k2",
    "k3": "--use-kl-loss --kl-loss-coef 0.2 --kl-loss-type k3",
    "unbiased_low_var_kl": "--use-kl-loss --kl-loss-coef 0.2 --kl-loss-type low_var_kl --use-unbiased-kl",
    "tis": "--use-tis --tis-clip 1.2 --tis-clip-low 0.8",
    "opsm": "--use-opsm --opsm-delta 0.01",
    "rollout_log_probs": "--use-rollout-logprobs",
}
