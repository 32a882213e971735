"""The settings of one job."""

import copy
import json
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal

from slimecp.blocks import Architecture
from slimecp.config.flags import Flag, flags_of
from slimecp.config.passthrough import passthrough_attributes
from slimecp.config.redaction import is_secret_name, redacted
from slimecp.config.sections.critic import CriticConfig
from slimecp.config.sections.distillation import DistillationConfig
from slimecp.config.sections.fleets import FleetsConfig
from slimecp.config.sections.generation import DataConfig, EvalConfig, HooksConfig, RewardConfig, RolloutConfig
from slimecp.config.sections.logs import DebugConfig, TrackingConfig
from slimecp.config.sections.lora import LoraConfig
from slimecp.config.sections.model import CheckpointConfig, ModelConfig
from slimecp.config.sections.mtp import MtpConfig
from slimecp.config.sections.resources import ClusterConfig, EngineConfig, ParallelConfig
from slimecp.config.sections.routing import RoutingConfig
from slimecp.config.sections.self_checks import SelfCheckConfig
from slimecp.config.sections.training import AlgorithmConfig, OptimizerConfig
from slimecp.config.sections.unsupported import NoEffectFlags, RefusedFlags
from slimecp.errors import UsageError

Purpose = Literal["train", "plan", "data"]


@dataclass(frozen=True)
class Config:
    cluster: ClusterConfig
    model: ModelConfig
    parallel: ParallelConfig
    checkpoint: CheckpointConfig
    data: DataConfig
    rollout: RolloutConfig
    reward: RewardConfig
    eval: EvalConfig
    algorithm: AlgorithmConfig
    critic: CriticConfig = field(default_factory=CriticConfig, kw_only=True)
    distillation: DistillationConfig = field(default_factory=DistillationConfig, kw_only=True)
    routing: RoutingConfig = field(default_factory=RoutingConfig, kw_only=True)
    optimizer: OptimizerConfig
    lora: LoraConfig = field(default_factory=LoraConfig, kw_only=True)
    mtp: MtpConfig = field(default_factory=MtpConfig, kw_only=True)
    hooks: HooksConfig
    tracking: TrackingConfig
    debug: DebugConfig
    self_checks: SelfCheckConfig = field(default_factory=SelfCheckConfig, kw_only=True)
    engine: EngineConfig
    fleets: FleetsConfig = field(default_factory=FleetsConfig, kw_only=True)
    no_effect: NoEffectFlags
    refused: RefusedFlags

    device: Literal["cuda", "cpu"] = "cpu"
    known_architecture: Architecture | None = None  # `slimecp data` runs without one
    custom: dict[str, Any] = field(default_factory=dict, repr=False)  # keys of the custom YAML that name no flag
    given: frozenset[str] = frozenset()  # fields set by the user, not by default
    notices: tuple[str, ...] = ()  # for the command to show once

    @property
    def architecture(self) -> Architecture:
        if self.known_architecture is None:
            raise UsageError("--hf-checkpoint is required, for the model's shapes")
        return self.known_architecture

    @property
    def model_dir(self) -> Path:
        """The local folder of --hf-checkpoint."""
        if self.checkpoint.hf_dir is None:
            raise UsageError("--hf-checkpoint is required, for the tokenizer")
        return self.checkpoint.hf_dir

    @property
    def only_evaluates(self) -> bool:
        return self.rollout.num_rollout == 0 and self.rollout.num_epoch is None

    @property
    def checkpoint_folder(self) -> Path | None:
        """--save, if the job trains."""
        trains = not (self.debug.debug_rollout_only or self.only_evaluates)
        return Path(self.checkpoint.save) if self.checkpoint.save and trains else None

    @property
    def dtype(self) -> Literal["bfloat16", "float32"]:
        return "bfloat16" if self.model.bf16 else "float32"

    @property
    def dtype_bytes(self) -> int:
        return 2 if self.model.bf16 else 4

    @property
    def world_size(self) -> int:
        return self.cluster.actor_num_nodes * self.cluster.actor_num_gpus_per_node

    @property
    def model_parallel_size(self) -> int:
        """Ranks that hold one copy of the model: TP x PP x CP."""
        split = self.parallel
        return split.tensor_model_parallel_size * split.pipeline_model_parallel_size * split.context_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return max(1, self.world_size // self.model_parallel_size)

    @property
    def packs(self) -> bool:
        """Whether micro-batches are filled up to a token budget, and not with --micro-batch-size samples."""
        split = self.parallel
        if split.use_dynamic_batch_size or "micro_batch_size" in self.given:
            return split.use_dynamic_batch_size
        return split.max_tokens_per_gpu is not None or not self.hook_sums_the_loss

    @property
    def hook_sums_the_loss(self) -> bool:
        """Such a hook may average over its micro-batch, and packing would then change the update."""
        return self.algorithm.loss_type == "custom_loss" or bool(self.hooks.custom_pg_loss_reducer_function_path)

    @property
    def loss_may_hold_logits(self) -> bool:
        """Only the hook's first call tells whether it does, and under CP it cannot."""
        return self.algorithm.loss_type == "custom_loss" and self.parallel.context_parallel_size == 1

    @property
    def chooses_budget(self) -> bool:
        """Whether the job packs, and no flag says how far."""
        return self.packs and self.parallel.max_tokens_per_gpu is None

    @property
    def roles_take_turns(self) -> bool:
        """Whether the actor and the critic each wait on the host while the other works."""
        return self.algorithm.use_critic and (self.cluster.offload_train or not self.critic.stays_on_device)

    @property
    def stage_layers(self) -> tuple[int, ...]:
        """How many layers each pipeline stage holds."""
        split = self.parallel
        first = [split.decoder_first_pipeline_num_layers] if split.decoder_first_pipeline_num_layers else []
        last = [split.decoder_last_pipeline_num_layers] if split.decoder_last_pipeline_num_layers else []
        other_stages = split.pipeline_model_parallel_size - len(first) - len(last)
        other_layers = self.architecture.layers - sum(first) - sum(last)
        return (*first, *(other_layers // other_stages for _ in range(other_stages)), *last)

    def with_dataset_size(self, rows: int) -> "Config":
        """Resolves the run's length, which under --num-epoch depends on how many prompts were loaded."""
        rollout = self.rollout
        if rollout.num_epoch is None:
            return self
        per_epoch = rows // rollout.rollout_batch_size
        if per_epoch == 0:
            raise UsageError(
                f"--num-epoch needs at least --rollout-batch-size {rollout.rollout_batch_size} prompts, "
                f"but --prompt-data gives {rows}"
            )
        return self.with_length(per_epoch * rollout.num_epoch, per_epoch)

    def with_length(self, num_rollout: int, per_epoch: int | None = None) -> "Config":
        rollout = replace(self.rollout, num_rollout=num_rollout, num_rollout_per_epoch=per_epoch)
        optimizer = self.optimizer
        if "lr_decay_iters" not in self.given:
            steps = num_rollout * rollout.samples_per_rollout // rollout.global_batch_size
            optimizer = replace(optimizer, lr_decay_iters=max(1, steps))
        if num_rollout and optimizer.warmup_steps >= optimizer.lr_decay_iters:
            raise UsageError(
                f"--lr-warmup-iters {optimizer.lr_warmup_iters} must be below the schedule's "
                f"{optimizer.lr_decay_iters} steps (--lr-decay-iters)"
            )
        return replace(self, rollout=rollout, optimizer=optimizer)

    def flat(self) -> dict[str, Any]:
        """Every setting under its slime attribute name, in slime's types, for the `args` that plugins get."""
        values: dict[str, Any] = {"sglang_tool_call_parser": None, "sglang_reasoning_parser": None}
        values |= {"sglang_enable_deterministic_inference": False, "sglang_speculative_algorithm": None}
        values |= {"router_policy": None} | passthrough_attributes(self.engine.server_args + self.engine.router_args)
        for name, section in SECTIONS.items():
            for item in flags_of(section):
                value = getattr(getattr(self, name), item.key)
                values[item.key] = list(value) if isinstance(value, tuple) else value
        if self.checkpoint.hf_dir is not None:
            values["hf_checkpoint"] = str(self.checkpoint.hf_dir)
        values |= {"device": self.device, "world_size": self.world_size, "data_parallel_size": self.data_parallel_size}
        values |= {"eval_datasets": list(self.eval.datasets), "use_critic": self.algorithm.use_critic}
        values["prompt_sets"] = list(self.data.sets)
        return copy.deepcopy(values | self.custom)

    def public(self) -> dict[str, Any]:
        """`flat()` without keys, passwords and the custom YAML's values, which may hold them: safe to log or store."""
        hidden = {item.key for item in FLAGS.values() if item.options.secret} | {"eval_datasets", "rm_url"}
        hidden |= {"wandb_host", *self.custom}
        values = self.flat() | {"prompt_sets": [each.path for each in self.data.sets]}
        return {key: redacted(value) for key, value in values.items() if key not in hidden and not is_secret_name(key)}

    def stored(self) -> dict[str, Any]:
        """`public()` as a checkpoint's manifest gives it back."""
        return json.loads(json.dumps(self.public(), default=str))


SECTIONS: dict[str, Any] = {item.name: item.type for item in fields(Config) if is_dataclass(item.type)}
FLAGS: dict[str, Flag] = {item.key: item for section in SECTIONS.values() for item in flags_of(section)}
