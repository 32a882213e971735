"""slime and Megatron flags that parse, but either change nothing here or are refused."""

from dataclasses import dataclass
from typing import Any, Literal

from slimecp.config.flags import flag


def _no_effect(default: Any, reason: str, **options: Any) -> Any:
    return flag(default, reason, no_effect=True, **options)


def _refused(default: Any, reason: str, also: tuple[Any, ...] = ()) -> Any:
    return flag(default, reason, accepted=(default, *also))


_ALWAYS_ON = "always on"
_SPEED_HINT = "speed hints for kernels that are not used"
_FROM_CHECKPOINT = "taken from --hf-checkpoint"
_ACTORS_GPUS = "the critic runs on the actor's GPUs"
_NO_FP8 = "FP8 training is not implemented"
_NO_DROPOUT = "dropout is always 0, so that the trainer's log-probs match the engine's"
_NO_AUX_LOSS = "no auxiliary router loss is added"
_NO_VIRTUAL_STAGES = "interleaved pipeline stages are not implemented"
_WHOLE_WEIGHTS = "whole weights are always sent"
_PROFILING = "memory is logged for each phase, and --profile-dir traces a step"
_ENGINE_RESTARTS = "failed engines are always restarted; see --engine-timeout-secs"


@dataclass(frozen=True)
class NoEffectFlags:
    """Flags without effect

    They are accepted, and listed once at start.
    """

    train_backend: Literal["megatron"] = _no_effect("megatron", "Megatron is the only back end")
    use_distributed_optimizer: bool = _no_effect(False, _ALWAYS_ON)
    accumulate_allreduce_grads_in_fp32: bool = _no_effect(False, _ALWAYS_ON)
    attention_softmax_in_fp32: bool = _no_effect(False, _ALWAYS_ON)
    recompute_loss_function: bool = _no_effect(False, _ALWAYS_ON)
    check_weight_update_equal: bool = _no_effect(False, _ALWAYS_ON)
    overlap_cpu_optimizer_d2h_h2d: bool = _no_effect(False, _ALWAYS_ON)
    moe_grouped_gemm: bool = _no_effect(False, _ALWAYS_ON)
    moe_router_dtype: Literal["fp32"] | None = _no_effect(None, _ALWAYS_ON)
    qwen_gdn_backend: Literal["fla", "flashqla"] = _no_effect("fla", "--gdn-backend chooses the kernels")
    attention_backend: str = _no_effect("auto", _SPEED_HINT)
    use_flash_attn: bool = _no_effect(False, _SPEED_HINT)
    transformer_impl: str | None = _no_effect(None, _SPEED_HINT)
    no_rope_fusion: bool = _no_effect(False, _SPEED_HINT)
    no_masked_softmax_fusion: bool = _no_effect(False, _SPEED_HINT)
    no_persist_layer_norm: bool = _no_effect(False, _SPEED_HINT)
    no_gradient_accumulation_fusion: bool = _no_effect(False, _SPEED_HINT)
    moe_token_dispatcher_type: Literal["allgather", "alltoall", "flex"] = _no_effect("alltoall", _SPEED_HINT)
    moe_enable_deepep: bool = _no_effect(False, _SPEED_HINT)
    moe_permute_fusion: bool = _no_effect(False, _SPEED_HINT)
    overlap_grad_reduce: bool = _no_effect(False, "gradients and parameters are exchanged once per step")
    overlap_param_gather: bool = _no_effect(False, "gradients and parameters are exchanged once per step")
    moe_token_drop_policy: Literal["probs", "position"] = _no_effect("probs", "no token is dropped")
    moe_router_load_balancing_type: Literal["none", "aux_loss", "seq_aux_loss", "global_aux_loss"] = _no_effect(
        "none", _NO_AUX_LOSS
    )
    enable_experimental: bool = _no_effect(False, "none of Megatron's experimental layers is used")
    no_check_for_nan_in_loss_and_grad: bool = _no_effect(False, "a step whose gradient is not finite is skipped")
    no_position_embedding: bool = _no_effect(False, _FROM_CHECKPOINT)
    use_gated_attention: bool = _no_effect(False, _FROM_CHECKPOINT)
    max_position_embeddings: int | None = _no_effect(None, _FROM_CHECKPOINT)
    tokenizer_type: str | None = _no_effect(None, _FROM_CHECKPOINT)
    tokenizer_model: str | None = _no_effect(None, _FROM_CHECKPOINT)
    seq_length: int = _no_effect(4096, "it limits nothing, as in slime")
    make_vocab_size_divisible_by: int = _no_effect(128, "the vocabulary is padded automatically")
    data_pad_size_multiplier: int = _no_effect(128, "on a GPU, tokens are always padded to a multiple of 128 x TP")
    allgather_cp: bool = _no_effect(False, "there is one context-parallel layout")
    log_probs_max_tokens_per_gpu: int | None = _no_effect(None, "every pass uses the same micro-batches")
    update_weight_mode: Literal["full", "delta"] = _no_effect("full", _WHOLE_WEIGHTS)
    update_weight_delta_encoding: Literal["xor", "overwrite"] = _no_effect("xor", _WHOLE_WEIGHTS)
    update_weight_delta_checksum: Literal["xxh3-128", "blake3", "adler32"] = _no_effect("xxh3-128", _WHOLE_WEIGHTS)
    update_weight_local_checkpoint_dir: str | None = _no_effect(None, _WHOLE_WEIGHTS)
    record_memory_history: bool = _no_effect(False, _PROFILING)
    memory_snapshot_dir: str = _no_effect(".", _PROFILING)
    memory_snapshot_num_steps: int | None = _no_effect(None, _PROFILING)
    memory_recorder: Literal["torch", "memray"] = _no_effect("torch", _PROFILING)
    profile_target: tuple[Literal["train_overall", "train_actor", "train_log_probs"], ...] = _no_effect(
        ("train_overall",), _PROFILING
    )
    distributed_backend: str = _no_effect("nccl", "it is NCCL on GPUs and gloo on a CPU")
    rollout_data_transport: Literal["object-store", "nixl"] = _no_effect("object-store", "Ray's object store is used")
    use_distributed_post: bool = _no_effect(False, "every request leaves from the driver")
    http_proxy: str | None = _no_effect(None, "requests go through no proxy, as in slime", secret=True)
    model_name: str | None = _no_effect(None, _FROM_CHECKPOINT)
    padded_vocab_size: int | None = _no_effect(None, "the vocabulary is padded automatically")
    megatron_to_hf_mode: str | None = _no_effect(None, "weights need no conversion")
    use_fault_tolerance: bool = _no_effect(False, _ENGINE_RESTARTS)
    rollout_health_check_interval: float | None = _no_effect(None, _ENGINE_RESTARTS)
    rollout_health_check_timeout: float | None = _no_effect(None, _ENGINE_RESTARTS)
    rollout_health_check_first_wait: float | None = _no_effect(None, _ENGINE_RESTARTS)
    use_critic: bool = _no_effect(False, "--advantage-estimator ppo decides, as in slime")
    critic_num_nodes: int | None = _no_effect(None, _ACTORS_GPUS)
    critic_num_gpus_per_node: int | None = _no_effect(None, _ACTORS_GPUS)


@dataclass(frozen=True)
class RefusedFlags:
    """Refused flags

    They would change the results in a way that is not implemented, so any value but the accepted ones stops the job.
    """

    spec: tuple[str, ...] | None = _refused(
        None,
        "layers are built from config.json, and custom layer specs are not run",
        also=(
            ("slime_plugins.models.qwen3_5", "get_qwen3_5_spec"),
            ("slime_plugins.models.qwen3_5_vl", "get_qwen3_5_vl_model_provider"),
            ("slime_plugins.models.qwen3_next", "get_qwen3_next_spec"),
            ("slime_plugins.models.glm4", "get_glm_spec"),
            ("slime_plugins.models.minimax_m2", "get_minimax_m2_layer_spec"),
            ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"),
            ("megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"),
        ),
    )
    fp16: bool = _refused(False, "float16 needs loss scaling, which is not implemented; use --bf16")
    attention_dropout: float = _refused(0.0, _NO_DROPOUT)
    hidden_dropout: float = _refused(0.0, _NO_DROPOUT)
    moe_aux_loss_coeff: float = _refused(0.0, _NO_AUX_LOSS)
    moe_z_loss_coeff: float = _refused(0.0, _NO_AUX_LOSS)
    moe_router_bias_update_rate: float = _refused(0.0, "a router's bias keeps the checkpoint's values")
    moe_expert_capacity_factor: float | None = _refused(None, "experts never drop tokens")
    keep_old_actor: bool = _refused(False, "no copy of the sampling policy is kept; use --use-rollout-logprobs")
    release_train: bool = _refused(False, "the trainer is not restarted between rollouts; use --offload-train")
    opd_log_prob_top_k: int = _refused(0, "the KL to the teacher is estimated from the sampled token alone")
    use_stateless_adam: bool = _refused(False, "Adam keeps its moments; --reset-optimizer-states zeroes them")
    custom_model_provider_path: str | None = _refused(None, "models are built from config.json; see docs/models.md")
    custom_update_weight_post_write_path: str | None = _refused(
        None, "nothing runs between an export and its loading, so every node must see --update-weight-disk-dir"
    )
    freeze_indexer: bool = _refused(False, "no supported model has sparse attention")
    megatron_deepgemm_forward_layers: tuple[int, ...] | None = _refused(None, _NO_FP8)
    megatron_deepgemm_moe_forward_layers: tuple[int, ...] | None = _refused(None, _NO_FP8)
    megatron_deepgemm_forward_modules: tuple[str, ...] | None = _refused(None, _NO_FP8)
    megatron_deepgemm_moe_forward_modules: tuple[str, ...] | None = _refused(None, _NO_FP8)
    prefill_num_servers: int | None = _refused(None, "every engine does both prefill and decode")
    num_layers_per_virtual_pipeline_stage: int | None = _refused(None, _NO_VIRTUAL_STAGES)
    num_virtual_stages_per_pipeline_rank: int | None = _refused(None, _NO_VIRTUAL_STAGES)


# Whole families, refused by how their names start.
REFUSED_PREFIXES = {"--fp8-": _NO_FP8}
