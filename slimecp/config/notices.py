"""What the user should hear once at start: flags that do nothing, or not what they do in slime."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from slimecp.blocks import Moe
from slimecp.config.engine_groups import why_evaluation_needs_no_gpus
from slimecp.config.fp8 import engines_use_fp8
from slimecp.config.job import FLAGS, Config
from slimecp.config.sections.distillation import TEACHER_REWARD
from slimecp.config.sections.generation import BUILT_IN_ROLLOUT, SFT_ROLLOUT
from slimecp.config.sharing import sharing_obstacle

_UNCENTRED = ("reinforce_plus_plus", "ppo")  # they take rewards as they are, and discount them


def notices(config: Config, given: dict[str, Any]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for key, reason in _without_effect(config, given):
        if key in given and (FLAGS[key].options.no_effect or given[key] != FLAGS[key].default):
            by_reason[reason].append(FLAGS[key].name)
    for reason, names in by_reason.items():
        yield f"No effect ({reason}): {' '.join(names)}"
    if config.debug.debug_train_only and (config.engine.server_args or config.engine.router_args):
        yield "No effect (there are no engines): --sglang-* --router-*"
    if config.parallel.sequence_parallel and not given.get("sequence_parallel"):
        yield "--sequence-parallel is on, because experts need it under tensor parallelism"
    if not config.packs and "micro_batch_size" not in given:
        yield (
            "Each sample is a micro-batch, because your loss hook may average over its micro-batch. If it only sums "
            "over samples, --use-dynamic-batch-size gives the same update, and is faster on short samples"
        )
    if config.rollout.rollout_top_p < 1:
        yield "--rollout-top-p: log-probs are taken over the whole vocabulary, not over the nucleus as in slime"
    rollout = config.rollout
    if "rollout_batch_size" in given and (left_over := rollout.samples_per_rollout % rollout.global_batch_size):
        yield (
            f"--global-batch-size {rollout.global_batch_size} leaves {left_over} of each rollout's "
            f"{rollout.samples_per_rollout} samples unused"
        )
    algorithm = config.algorithm
    centred = algorithm.rewards_normalization and algorithm.advantage_estimator not in _UNCENTRED
    if algorithm.correct_mismatch and "correct_mismatch" not in given:
        rounds = engines_use_fp8(config.engine.server_args, config.known_architecture)
        cause = "The engines sample in FP8" if rounds else "Samples can come from older weights"
        yield (
            f"{cause}, so the loss corrects for that by truncated importance sampling; "
            "--no-correct-mismatch turns it off"
        )
    hooks = config.hooks
    replaced = (
        hooks.custom_reward_post_process_path or hooks.custom_advantage_function_path or config.distillation.use_opd
    )
    if rollout.n_samples_per_prompt == 1 and algorithm.loss_type == "policy_loss" and centred and not replaced:
        yield "With --n-samples-per-prompt 1 a reward is its group's mean, so advantages are 0; raise it to learn"
    if (
        config.distillation.use_opd
        and config.hooks.custom_rm_path in TEACHER_REWARD
        and rollout.rollout_temperature != 1
    ):
        yield (
            f"A teacher server scores at temperature 1, and the student at {rollout.rollout_temperature:g}, "
            "so their KL is not 0 even for equal models; --opd-type megatron scores both alike"
        )


def _without_effect(config: Config, given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Fields that change nothing in this job, each with the reason."""
    for key in given:
        options = FLAGS[key].options
        if key == "use_fault_tolerance" and config.self_checks.ci_test:  # which then ends an engine on purpose
            continue
        if options.needs == "eval_interval" and config.eval.eval_interval:  # --num-rollout 0 implies it
            continue
        if options.no_effect:
            yield key, options.help
        elif options.needs and not given.get(options.needs):
            yield key, f"without {FLAGS[options.needs].name}"
    for applies, reason, keys in _circumstances(config):
        if applies:
            yield from ((key, reason) for key in keys.split())


def _circumstances(config: Config) -> list[tuple[bool, str, str]]:
    algorithm, split, debug = config.algorithm, config.parallel, config.debug
    estimator = algorithm.advantage_estimator
    dense = config.known_architecture is not None and config.architecture.find(Moe) is None
    sharing = "colocate offload offload_rollout" + " offload_train" * (not algorithm.use_critic)
    critic = (
        "lambd value_clip critic_lr critic_lr_warmup_iters critic_load critic_save num_critic_only_steps "
        "init_method_std"
    )
    kl_in_reward = estimator.startswith("reinforce") or algorithm.use_critic
    corrects = algorithm.use_tis or algorithm.get_mismatch_metrics
    streaming = (
        "max_weight_staleness async_max_concurrent_samples rollout_submission_granularity pause_generation_mode "
        "async_data_buffer_capacity_factor async_unused_samples_handler custom_async_data_buffer_path"
    )
    sampling = (
        "rm_type group_rm custom_rm_path custom_generate_function_path rollout_sample_hook_path partial_rollout "
        "over_sampling_batch_size dynamic_sampling_filter_path rollout_sample_filter_path "
        "rollout_all_samples_process_path"
    )
    evaluates = config.eval.datasets and config.hooks.eval_function_path != SFT_ROLLOUT and not debug.debug_train_only
    policy_terms = "entropy_coef kl_loss_coef eps_clip eps_clip_high eps_clip_c use_opsm"
    obstacle = None if split.share_prefixes == "off" else sharing_obstacle(config)
    streams, no_eval_gpus = config.rollout.fully_async, why_evaluation_needs_no_gpus(config)
    return [
        (config.hooks.rollout_function_path != BUILT_IN_ROLLOUT, "with another rollout function", "skip_solved_after"),
        (config.hooks.rollout_function_path == SFT_ROLLOUT and not evaluates, "SFT samples nothing", sampling),
        (
            config.hooks.eval_function_path == SFT_ROLLOUT and not debug.debug_train_only,
            f"the SFT function cannot evaluate; give --eval-function-path {BUILT_IN_ROLLOUT}",
            "eval_prompt_data eval_config",
        ),
        (algorithm.loss_type == "sft_loss", "the SFT loss has no such term", policy_terms),
        (not streams, "without --fully-async", streaming),
        (streams, "--fully-async never aborts a sample", "partial_rollout mask_offpolicy_in_partial_rollout"),
        (config.rollout.num_epoch is None, "--num-rollout wins", "num_epoch"),
        (config.eval.eval_config is not None, "--eval-config wins", "eval_prompt_data"),
        (obstacle is not None, obstacle or "", "share_prefixes"),
        (split.use_dynamic_batch_size, "with --use-dynamic-batch-size", "micro_batch_size"),
        (not config.packs, "with --micro-batch-size and no --use-dynamic-batch-size", "max_tokens_per_gpu"),
        (split.recompute_granularity != "full", "without full recompute", "recompute_method recompute_num_layers"),
        (dense, "the model has no experts", "expert_tensor_parallel_size"),
        (not kl_in_reward, f"{estimator} takes no KL in the reward; see --use-kl-loss", "kl_coef"),
        (estimator not in _UNCENTRED, f"{estimator} does not discount", "gamma"),
        (not algorithm.use_critic, "without --advantage-estimator ppo", critic),
        (not algorithm.needs_reference, "there is no reference model", "ref_update_interval"),
        (not corrects, "without --use-tis", "custom_tis_function_path"),
        (not (corrects or algorithm.correct_mismatch), "without --use-tis", "tis_clip tis_clip_low"),
        (corrects or algorithm.use_rollout_logprobs, "another flag chose the correction", "correct_mismatch"),
        (algorithm.loss_type != "policy_loss", "only the policy loss is corrected", "correct_mismatch"),
        (algorithm.loss_type != "custom_loss", "without --loss-type custom_loss", "custom_loss_function_path"),
        (config.optimizer.lr_decay_style != "WSD", "without --lr-decay-style WSD", "lr_wsd_decay_iters"),
        (config.cluster.update_weight_transport != "disk", "without the disk transport", "update_weight_disk_dir"),
        (debug.debug_train_only, "there are no engines", f"{sharing} rollout_num_gpus eval_prompt_data eval_config"),
        (bool(config.cluster.rollout_external_engine_addrs), "the engines are external", "rollout_num_gpus"),
        (debug.debug_rollout_only, "there is no trainer", sharing),
        (debug.debug_train_only, "there are no engines", "sglang_config"),
        (bool(no_eval_gpus), no_eval_gpus or "", "eval_num_gpus eval_num_gpus_per_engine eval_max_in_flight"),
    ]
