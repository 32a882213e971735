"""Metrics and debugging."""

from dataclasses import dataclass
from typing import Literal

from slimecp.config.flags import flag


@dataclass(frozen=True)
class TrackingConfig:
    """Logging"""

    metrics_file: str | None = flag(
        None, "Append one JSON object per line here.", derived="<save>/metrics.jsonl", path=True
    )
    logprob_gap_warning: float = flag(
        None,
        "Warn when train/train_rollout_logprob_abs_diff exceeds this.",
        derived="0.001 in float32, 0.05 in bfloat16, 0.2 with FP8 in the engines",
        above=0,
    )
    log_passrate: bool = flag(False, "Log pass@k.")
    log_multi_turn: bool = flag(False, "Log turn counts and lengths without tool output.")
    log_reward_category: str | None = flag(None, "Log how often this entry of a dict reward takes each value.")
    log_correct_samples: bool = flag(False, "Log the lengths and mean log-prob of responses whose reward is 1.")
    use_rollout_entropy: bool = flag(False, "Log the old policy's entropy.")
    use_wandb: bool = flag(False, "Log to Weights & Biases.")
    wandb_project: str | None = flag(None, "Project.", needs="use_wandb")
    wandb_group: str | None = flag(None, "Group, which also names the run.", needs="use_wandb")
    wandb_random_suffix: bool = flag(
        True, "Add no random suffix to the group.", name="--disable-wandb-random-suffix", needs="use_wandb"
    )
    wandb_team: str | None = flag(None, "Entity.", needs="use_wandb")
    wandb_key: str | None = flag(None, "API key. `WANDB_API_KEY` keeps it out of process lists.", secret=True)
    wandb_host: str | None = flag(None, "Address of a private server.", needs="use_wandb")
    wandb_mode: Literal["online", "offline", "disabled"] | None = flag(None, "Mode.", needs="use_wandb")
    wandb_dir: str | None = flag(None, "Folder for its local files.", path=True, needs="use_wandb")
    wandb_run_id: str | None = flag(None, "Continue this run.", needs="use_wandb")
    wandb_always_use_train_step: bool = flag(False, "Count rollout/step and eval/step in optimizer steps.")
    use_tensorboard: bool = flag(False, "Log to `$TENSORBOARD_DIR`, else `tensorboard_log/<project>/<experiment>`.")
    tb_project_name: str | None = flag(None, "That project.", needs="use_tensorboard")
    tb_experiment_name: str | None = flag(None, "That experiment.", derived="the time", needs="use_tensorboard")


@dataclass(frozen=True)
class DebugConfig:
    """Debugging"""

    debug_train_only: bool = flag(False, "Start no engines. The rollout function still runs, which is how SFT works.")
    debug_rollout_only: bool = flag(False, "Start no trainer.")
    save_debug_rollout_data: str | None = flag(None, "Save each rollout's samples; holds `{rollout_id}`.", path=True)
    load_debug_rollout_data: str | None = flag(None, "Train on saved samples, without engines.", path=True)
    load_debug_rollout_data_subsample: float | None = flag(
        None, "Keep this share of them, half from each end.", above=0, at_most=1, needs="load_debug_rollout_data"
    )
    save_debug_train_data: str | None = flag(None, "Save the trainer's input; holds `{rollout_id}`.", path=True)
    dump_details: str | None = flag(None, "Save both under this folder.", path=True)
    profile_dir: str | None = flag(None, "Write torch profiler traces of training here.", path=True)
    profile_step_start: int | None = flag(
        None, "The first rollout to trace, counted from 0.", derived="the job's second", at_least=0, needs="profile_dir"
    )
    profile_step_end: int | None = flag(
        None, "Trace up to this one, and not it.", derived="the one after the first", at_least=1, needs="profile_dir"
    )
