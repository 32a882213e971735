"""Fills in the defaults that depend on other flags."""

from types import SimpleNamespace
from typing import Any

from slimecp.blocks import Architecture
from slimecp.config.job import FLAGS
from slimecp.config.sections.generation import BUILT_IN_ROLLOUT, FULLY_ASYNC_ROLLOUT, SFT_ROLLOUT
from slimecp.config.shapes import shape_values

_FALLBACKS = {
    "over_sampling_batch_size": "rollout_batch_size",
    "eps_clip_high": "eps_clip",
    "eval_reward_key": "reward_key",
    "eval_max_response_len": "rollout_max_response_len",
    "eval_max_context_len": "rollout_max_context_len",
    "eval_temperature": "rollout_temperature",
    "eval_top_p": "rollout_top_p",
    "eval_top_k": "rollout_top_k",
    "eval_input_key": "input_key",
    "eval_label_key": "label_key",
    "eval_tool_key": "tool_key",
    "eval_function_path": "rollout_function_path",
    "exp_avg_sq_dtype": "exp_avg_dtype",
}


def with_defaults(
    given: dict[str, Any],
    device: str,
    architecture: Architecture | None,
    asynchronous: bool = False,
    fp8_in_engines: bool = False,
) -> dict[str, Any]:
    """A value for every flag. Contradictions are left in place for the checks to name."""
    flags = SimpleNamespace(
        **{key: item.convert({}) if item.default == {} else item.default for key, item in FLAGS.items()}
    )
    vars(flags).update(given)
    if architecture is not None:
        vars(flags).update(shape_values(architecture))
    _precision(flags, device, fp8_in_engines)
    _outputs(flags)
    _supervision(flags, given, architecture)
    _cluster(flags)
    _parallelism(flags)
    _batch(flags)
    _streaming(flags)
    _mismatch(flags, asynchronous, fp8_in_engines)
    for key, fallback in _FALLBACKS.items():
        _fill(flags, key, getattr(flags, fallback))
    return vars(flags)


def _fill(flags: SimpleNamespace, key: str, value: Any) -> None:
    if getattr(flags, key) is None:
        setattr(flags, key, value)


def _precision(flags: SimpleNamespace, device: str, fp8_in_engines: bool) -> None:
    _fill(flags, "bf16", device == "cuda" and not flags.fp32)
    _fill(flags, "fp32", not flags.bf16)
    _fill(flags, "logprob_gap_warning", 0.2 if fp8_in_engines else 0.05 if flags.bf16 else 1e-3)
    # slime's launchers give both flags, and there the host keeps fp32 moments.
    lean = flags.use_precision_aware_optimizer and not flags.optimizer_cpu_offload
    _fill(flags, "exp_avg_dtype", "bf16" if lean else "fp32")


def _outputs(flags: SimpleNamespace) -> None:
    if flags.finetune and flags.load:
        flags.no_load_optim = True
        _fill(flags, "start_rollout_id", 0)
    if flags.num_rollout == 0 and flags.load:  # it only evaluates
        flags.no_load_optim = True
    if flags.num_rollout == 0 and (flags.eval_prompt_data or flags.eval_config or flags.val_data or flags.val_size):
        _fill(flags, "eval_interval", 1)
    if flags.save:
        _fill(flags, "metrics_file", f"{flags.save}/metrics.jsonl")
    if flags.dump_details:
        _fill(flags, "save_debug_rollout_data", f"{flags.dump_details}/rollout_data/{{rollout_id}}.pt")
        _fill(flags, "save_debug_train_data", f"{flags.dump_details}/train_data/{{rollout_id}}.pt")
    if flags.load_debug_rollout_data:
        flags.debug_train_only = True


def _supervision(flags: SimpleNamespace, given: dict[str, Any], architecture: Architecture | None) -> None:
    """With no engines and no other source of samples, a supervised job trains on its data file."""
    other_source = flags.custom_generate_function_path or flags.load_debug_rollout_data
    if flags.loss_type != "sft_loss" or other_source or given.get("rollout_function_path", SFT_ROLLOUT) != SFT_ROLLOUT:
        return
    if architecture and architecture.engine_problem and not flags.debug_rollout_only:
        flags.debug_train_only = True
    if flags.debug_train_only:
        flags.rollout_function_path = SFT_ROLLOUT


def _cluster(flags: SimpleNamespace) -> None:
    world_size = flags.actor_num_nodes * flags.actor_num_gpus_per_node
    _fill(flags, "rollout_num_gpus", world_size if flags.colocate else flags.rollout_num_gpus_per_engine)
    if flags.debug_train_only or flags.rollout_external_engine_addrs:
        flags.rollout_num_gpus = 0
    if flags.debug_train_only or flags.debug_rollout_only:  # one side alone has nobody to share with
        flags.colocate = flags.offload = flags.offload_train = flags.offload_rollout = False
    _fill(flags, "offload_train", flags.colocate or flags.offload)
    _fill(flags, "offload_rollout", flags.colocate or flags.offload)


def _parallelism(flags: SimpleNamespace) -> None:
    # Megatron's expert layer needs sequence parallelism under TP, and without TP there is nothing to split.
    wanted = flags.sequence_parallel or bool(flags.num_experts)
    flags.sequence_parallel = wanted and flags.tensor_model_parallel_size > 1
    flags.use_routing_replay = flags.use_routing_replay or flags.use_rollout_routing_replay
    flags.balance_data = flags.balance_data or flags.balance_by_flops
    if flags.recompute_granularity == "full":
        _fill(flags, "recompute_method", "uniform")
        _fill(flags, "recompute_num_layers", 1)
    else:
        flags.recompute_method = flags.recompute_num_layers = None


def _streaming(flags: SimpleNamespace) -> None:
    if flags.rollout_function_path == FULLY_ASYNC_ROLLOUT:  # slime's switch, where the engines' limit is the only one
        flags.rollout_function_path, flags.fully_async = BUILT_IN_ROLLOUT, True
        own_engines = flags.rollout_num_gpus // flags.rollout_num_gpus_per_engine
        engines = len(flags.rollout_external_engine_addrs or ()) or own_engines
        limit = max(flags.sglang_server_concurrency * engines, flags.n_samples_per_prompt)
        _fill(flags, "async_max_concurrent_samples", limit)
    if flags.eval_function_path == FULLY_ASYNC_ROLLOUT:
        flags.eval_function_path = BUILT_IN_ROLLOUT
    _fill(flags, "async_max_concurrent_samples", flags.rollout_batch_size * flags.n_samples_per_prompt)


def _mismatch(flags: SimpleNamespace, asynchronous: bool, fp8_in_engines: bool) -> None:
    if flags.fully_async:
        is_stale = flags.max_weight_staleness != 0 or flags.update_weights_interval > 1
    else:
        is_stale = asynchronous or (flags.partial_rollout and not flags.mask_offpolicy_in_partial_rollout)
    _fill(flags, "correct_mismatch", (is_stale or fp8_in_engines) and not flags.debug_train_only)
    if flags.use_tis or flags.use_rollout_logprobs or flags.get_mismatch_metrics or flags.loss_type != "policy_loss":
        flags.correct_mismatch = False


def _batch(flags: SimpleNamespace) -> None:
    replica = flags.tensor_model_parallel_size * flags.pipeline_model_parallel_size * flags.context_parallel_size
    smallest_step = flags.micro_batch_size * max(1, flags.actor_num_nodes * flags.actor_num_gpus_per_node // replica)
    # Commands that do not train need no rollout batch, so they get one that fills a step.
    _fill(flags, "rollout_batch_size", -(-(flags.global_batch_size or smallest_step) // flags.n_samples_per_prompt))
    samples = flags.rollout_batch_size * flags.n_samples_per_prompt
    if flags.num_steps_per_rollout:
        _fill(flags, "global_batch_size", max(1, samples // flags.num_steps_per_rollout))
    _fill(flags, "global_batch_size", smallest_step)
    if flags.num_steps_per_rollout is None or samples // flags.num_steps_per_rollout == flags.global_batch_size:
        flags.num_steps_per_rollout = max(1, samples // flags.global_batch_size)
    if flags.num_rollout is not None:
        flags.num_epoch = None
    _fill(flags, "num_rollout", 0)  # until `Config.with_dataset_size`
    if flags.n_samples_per_prompt == 1:
        flags.grpo_std_normalization = False
    if flags.rollout_max_context_len:
        _fill(flags, "rollout_max_prompt_len", flags.rollout_max_context_len - 1)
