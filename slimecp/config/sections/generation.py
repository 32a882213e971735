"""Prompts, sampling, rewards, evaluation and the user's own code."""

from dataclasses import dataclass, field
from typing import Any, Literal

from slimecp.config.flags import flag

BUILT_IN_ROLLOUT = "slime.rollout.sglang_rollout.generate_rollout"
FULLY_ASYNC_ROLLOUT = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
SFT_ROLLOUT = "slime.rollout.sft_rollout.generate_rollout"
BUILT_IN_DATA_SOURCE = "slime.rollout.data_source.RolloutDataSourceWithBuffer"


@dataclass(frozen=True)
class PromptSet:
    """One of several training sets. What it leaves at None comes from the flags."""

    name: str
    path: str
    weight: float | None = None  # None draws each set in proportion to its rows
    input_key: str | None = None
    label_key: str | None = None
    metadata_key: str | None = None
    tool_key: str | None = None
    multimodal_keys: dict[str, Any] | None = None
    apply_chat_template: bool | None = None
    apply_chat_template_kwargs: dict[str, Any] | None = None
    rm_type: str | None = None
    custom_rm_path: str | None = None
    custom_generate_function_path: str | None = None
    max_prompt_len: int | None = None
    max_response_len: int | None = None


@dataclass(frozen=True)
class DataConfig:
    """Data"""

    prompt_data: str | None = flag(
        None, "Prompt file. `FILE@[a:b]` selects rows. Repeat the flag to mix several.", path=True, repeatable=True
    )
    prompt_weights: tuple[float, ...] | None = flag(None, "How often each set is drawn.", derived="by their rows")
    prompt_config: str | None = flag(
        None, "YAML of training sets, each with its own keys, grader and limits.", path=True
    )
    skip_solved_after: int | None = flag(
        None, "Rest a prompt once this many of its groups in a row were all solved.", at_least=1
    )
    skip_solved_epochs: int = flag(
        8, "How many of its turns it then misses.", at_least=1, at_most=1000, needs="skip_solved_after"
    )
    solved_reward: float = flag(1.0, "The least reward that counts as solved.", needs="skip_solved_after")
    input_key: str = flag("input", "Column of the prompt: text or a list of messages.")
    label_key: str | None = flag(None, "Column of the label.")
    metadata_key: str = flag("metadata", "Column of the metadata.")
    tool_key: str = flag("tools", "Column of the tool definitions.")
    multimodal_keys: dict[str, Any] | None = flag(
        None, 'Column of the images: `{"image": "images"}`. With `{}`, only messages, plugins and agents bring them.'
    )
    apply_chat_template: bool = flag(False, "Render prompts with the tokenizer's chat template.")
    apply_chat_template_kwargs: dict[str, Any] = flag({}, "Extra arguments for the template.")
    rollout_shuffle: bool = flag(False, "Shuffle the prompts in each epoch.")
    rollout_seed: int = flag(42, "Seed of that shuffle.")
    rollout_global_dataset: bool = flag(
        True, "Read no prompt file; the rollout function finds its own data.", name="--disable-rollout-global-dataset"
    )
    loss_mask_type: Literal["qwen", "qwen3", "qwen3_5", "distill_qwen"] = flag(
        "qwen", "Rule that finds the assistant's tokens for SFT."
    )

    sets: tuple[PromptSet, ...] = ()  # empty with a single --prompt-data


@dataclass(frozen=True)
class RolloutConfig:
    """Rollout"""

    num_rollout: int = flag(None, "Length of the run. 0 only evaluates.", derived="from --num-epoch", at_least=0)
    num_epoch: int | None = flag(None, "Length of the run in passes over the prompts.", at_least=1)
    rollout_batch_size: int = flag(None, "Prompt groups kept per rollout. Required.", at_least=1)
    n_samples_per_prompt: int = flag(1, "Samples per group.", at_least=1)
    global_batch_size: int = flag(
        None,
        "Samples per optimizer step. What is left of a rollout is dropped.",
        derived="from --num-steps-per-rollout, else micro-batch size x DP",
        at_least=1,
    )
    num_steps_per_rollout: int = flag(
        None, "Optimizer steps per rollout.", derived="from --global-batch-size", at_least=1
    )
    seed: int = flag(1234, "Seed of the trainer and the engines.", at_least=0, below=2**31)
    rollout_max_response_len: int | None = flag(None, "Most new tokens per sample.", at_least=1)
    rollout_max_prompt_len: int | None = flag(
        None, "Longer prompts are dropped at load.", derived="context length - 1", at_least=1
    )
    rollout_max_context_len: int | None = flag(None, "Most tokens in prompt plus response.", at_least=2)
    rollout_temperature: float = flag(1.0, "Sampling temperature. Training divides logits by it too.", above=0)
    rollout_top_p: float = flag(1.0, "Nucleus sampling. Log-probs are not renormalised.", above=0, at_most=1)
    rollout_top_k: int = flag(-1, "Top-k sampling; -1 is off.", at_least=-1)
    rollout_stop: tuple[str, ...] | None = flag(None, "Stop strings.")
    rollout_stop_token_ids: tuple[int, ...] | None = flag(None, "Stop tokens.")
    rollout_skip_special_tokens: bool = flag(False, "Leave special tokens out of the response text.")
    over_sampling_batch_size: int = flag(None, "Groups started per refill.", derived="--rollout-batch-size", at_least=1)
    partial_rollout: bool = flag(False, "Carry unfinished groups over to the next rollout.")
    mask_offpolicy_in_partial_rollout: bool = flag(
        False, "Do not train on the tokens they had before.", needs="partial_rollout"
    )
    max_sampling_rounds: int = flag(20, "Stop the job after this many refills in a row keep no group.", at_least=1)
    max_failed_group_share: float = flag(
        0.0, "Share of a rollout's groups that may fail in a plugin and be dropped.", at_least=0, at_most=1
    )
    sample_timeout_secs: float | None = flag(
        None, "A generator, sample hook or reward that takes longer for one sample fails its group.", above=0
    )
    fully_async: bool = flag(
        False, "Keep generating across steps and weight syncs. Needs engines on their own GPUs.", negatable=True
    )
    max_weight_staleness: int | None = flag(
        None, "Most weight versions between sampling a token and training on it.", derived="no limit", at_least=0
    )
    async_max_concurrent_samples: int = flag(
        None, "Samples being generated at once, rounded down to whole groups.", derived="a rollout's", at_least=1
    )
    rollout_submission_granularity: Literal["sample", "group"] = flag(
        "sample", "Start a group once any group's worth of samples has ended, or only once a whole group has."
    )
    async_data_buffer_capacity_factor: float = flag(
        2.0, "No group starts while this many batches, and at least one, wait for the trainer.", above=0
    )
    async_unused_samples_handler: Literal["retry", "drop"] = flag(
        "retry", "What becomes of an aborted group's prompt. It is retried three times at most."
    )
    pause_generation_mode: Literal["retract", "in_place", "abort"] = flag(
        "retract", "A sync rebuilds running requests' caches, or with `in_place` keeps them. `abort` is refused."
    )

    num_rollout_per_epoch: int | None = None  # set by `Config.with_dataset_size` under --num-epoch

    @property
    def samples_per_rollout(self) -> int:
        return self.rollout_batch_size * self.n_samples_per_prompt


@dataclass(frozen=True)
class RewardConfig:
    """Reward"""

    rm_type: str | None = flag(
        None, "Built-in grader: math, deepscaler, dapo, f1, gpqa, remote_rm, random or boxed_<type>."
    )
    rm_url: str | None = flag(None, "Address of the remote_rm grader.")
    group_rm: bool = flag(False, "Score each finished group in one call.")
    reward_key: str | None = flag(None, "Entry to use when a reward is a dict.")
    eval_reward_key: str | None = flag(None, "The same for evaluation.", derived="--reward-key")


@dataclass(frozen=True)
class EvalDataset:
    """One evaluation set. Its own entry in --eval-config beats that file's defaults, which beat the flags."""

    name: str
    path: str
    input_key: str
    label_key: str | None
    tool_key: str | None
    metadata_key: str | None
    apply_chat_template: bool
    apply_chat_template_kwargs: dict[str, Any]
    n_samples_per_eval_prompt: int
    temperature: float
    top_p: float
    top_k: int
    max_response_len: int | None
    stop: tuple[str, ...] | None
    stop_token_ids: tuple[int, ...] | None
    min_new_tokens: int | None
    repetition_penalty: float | None = None
    multimodal_keys: dict[str, Any] | None = None
    # These override a sample's own settings, so they stay unset unless --eval-config gives them.
    rm_type: str | None = None
    custom_rm_path: str | None = None
    custom_generate_function_path: str | None = None
    metadata_overrides: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EvalConfig:
    """Evaluation"""

    eval_interval: int | None = flag(None, "Rollouts between evaluations.", at_least=1)
    skip_eval_before_train: bool = flag(False, "Do not evaluate before the first rollout.")
    eval_prompt_data: tuple[str, ...] | None = flag(None, "Evaluation sets: NAME PATH pairs.", needs="eval_interval")
    eval_config: str | None = flag(None, "YAML or JSON list of sets instead.", path=True, needs="eval_interval")
    n_samples_per_eval_prompt: int = flag(1, "Samples per evaluation prompt.", at_least=1)
    eval_max_response_len: int | None = flag(None, "Most new tokens.", derived="as in rollouts", at_least=1)
    eval_min_new_tokens: int | None = flag(None, "Fewest new tokens.", at_least=0)
    eval_max_prompt_len: int | None = flag(None, "Longer prompts are dropped at load.", at_least=1)
    eval_max_context_len: int | None = flag(None, "Most tokens in all.", derived="as in rollouts", at_least=2)
    eval_temperature: float = flag(None, "Temperature; 0 is greedy.", derived="as in rollouts", at_least=0)
    eval_top_p: float = flag(None, "Nucleus sampling.", derived="as in rollouts", above=0, at_most=1)
    eval_top_k: int = flag(None, "Top-k sampling.", derived="as in rollouts", at_least=-1)
    eval_input_key: str = flag(None, "Column of the prompt.", derived="--input-key")
    eval_label_key: str | None = flag(None, "Column of the label.", derived="--label-key")
    eval_tool_key: str = flag(None, "Column of the tool definitions.", derived="--tool-key")
    val_data: str | None = flag(None, "Conversations or text for SFT validation loss.", path=True)
    val_size: float | None = flag(
        None, "Instead, hold out this many rows of --prompt-data, or this share if below 1.", above=0
    )

    datasets: tuple[EvalDataset, ...] = ()

    def held_out_rows(self, rows: int) -> int:
        """How many of the prompt file's `rows` --val-size keeps for validation."""
        if self.val_size is None:
            return 0
        return int(self.val_size) if self.val_size >= 1 else max(1, round(rows * self.val_size))


@dataclass(frozen=True)
class HooksConfig:
    """Plugins

    A path is dotted, `package.module.name`, and is imported from `PYTHONPATH` or the working directory.
    """

    custom_config_path: str | None = flag(
        None, "YAML whose keys become attributes of `args`. Keys that name a flag override it.", path=True
    )
    rollout_function_path: str = flag(BUILT_IN_ROLLOUT, "Replaces the whole rollout.")
    eval_function_path: str = flag(None, "Replaces the whole evaluation.", derived="--rollout-function-path")
    data_source_path: str = flag(BUILT_IN_DATA_SOURCE, "Class that supplies prompt groups.")
    custom_generate_function_path: str | None = flag(None, "Generates one sample.")
    rollout_sample_hook_path: tuple[str, ...] = flag(
        (), "Runs between generation and reward. May be repeated.", repeatable=True
    )
    custom_rm_path: str | None = flag(None, "Scores a sample, or a group under --group-rm.")
    dynamic_sampling_filter_path: str | None = flag(None, "Keeps or drops each finished group.")
    buffer_filter_path: str | None = flag(None, "Chooses the groups to take from the partial-rollout buffer.")
    custom_async_data_buffer_path: str | None = flag(None, "Class that holds finished groups under --fully-async.")
    rollout_sample_filter_path: str | None = flag(None, "Marks kept samples that must not be trained on.")
    rollout_all_samples_process_path: str | None = flag(None, "Sees every finished group, dropped ones too.")
    custom_reward_post_process_path: str | None = flag(None, "Replaces reward normalisation.")
    custom_convert_samples_to_train_data_path: str | None = flag(None, "Builds the trainer's input from samples.")
    custom_rollout_log_function_path: str | None = flag(None, "Logs a rollout.")
    custom_eval_rollout_log_function_path: str | None = flag(None, "Logs an evaluation.")
    custom_advantage_function_path: str | None = flag(None, "Computes advantages and returns.")
    rollout_data_postprocess_path: str | None = flag(None, "Edits the trainer's input once advantages exist.")
    custom_tis_function_path: str | None = flag(None, "Corrects for the engine-trainer mismatch.")
    custom_pg_loss_reducer_function_path: str | None = flag(None, "Reduces the policy term to a scalar.")
    custom_megatron_init_path: str | None = flag(None, "Runs on each trainer rank, before the model is built.")
    custom_megatron_before_log_prob_hook_path: str | None = flag(None, "Runs there before each log-prob pass.")
    custom_megatron_before_train_step_hook_path: str | None = flag(
        None, "Runs there before each optimizer step's passes."
    )
    load_forge_rollout_data: str | None = flag(
        None, "Saved samples for `slime.rollout.forge_load.generate_rollout`; may hold `{rollout_id}`.", path=True
    )
    rollout_buffer_url: str | None = flag(None, "For a rollout-buffer plugin, which reads it from `args`.", secret=True)
    rollout_task_type: str = flag("math", "For that plugin too.")
    fetch_trajectory_retry_times: int = flag(-1, "For that plugin too; -1 means without end.", at_least=-1)
    min_batch_collection_ratio: float = flag(1.0, "For that plugin too.", at_least=0)
    custom_loss_function_path: str | None = flag(None, "The loss under `--loss-type custom_loss`.")
