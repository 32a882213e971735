"""Where the job runs and how the model is split over it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from slimecp.config.flags import flag


@dataclass(frozen=True)
class ClusterConfig:
    """Cluster"""

    device: Literal["auto", "cuda", "cpu"] = flag(
        "auto",
        "`auto` is cuda when the machine that runs train.py has an NVIDIA GPU; give `cuda` if the Ray head has none. "
        "On a CPU each GPU in the other flags is one process.",
    )
    actor_num_nodes: int = flag(1, "Nodes that train.", at_least=1)
    actor_num_gpus_per_node: int = flag(8, "Training GPUs on each of them.", at_least=1)
    colocate: bool = flag(False, "Engines share the trainer's GPUs.", negatable=True)
    rollout_num_gpus: int = flag(
        None,
        "GPUs for engines, besides the trainer's unless colocated.",
        derived="the trainer's GPUs if colocated, else one engine's",
        at_least=0,
    )
    rollout_num_gpus_per_engine: int = flag(1, "GPUs in one engine.", at_least=1)
    num_gpus_per_node: int = flag(8, "Node width assumed when placing engines.", at_least=1)
    offload: bool = flag(False, "Short for --offload-train --offload-rollout.")
    offload_train: bool = flag(
        None, "The trainer gives up GPU memory during generation.", derived="on if colocated", negatable=True
    )
    offload_rollout: bool = flag(
        None, "Engines give up GPU memory during training.", derived="on if colocated", negatable=True
    )
    update_weights_interval: int = flag(1, "Rollouts between weight syncs in train_async.py.", at_least=1)
    update_weight_buffer_size: int = flag(
        512 * 2**20,
        "Bytes per weight-sync bucket.",
        derived="512 MiB, and up to 2 GiB where GPUs have room",
        at_least=1,
    )
    update_weight_transport: Literal["nccl", "disk"] = flag("nccl", "How weights reach engines (gloo on a CPU).")
    update_weight_disk_dir: str | None = flag(None, "Folder that all nodes see, for the disk transport.", path=True)
    update_weight_disk_keep_files: bool = flag(False, "Keep every export there.", needs="update_weight_disk_dir")
    rollout_external_engine_addrs: tuple[str, ...] | None = flag(None, "Use these running engines (HOST:PORT).")
    train_env_vars: dict[str, Any] = flag({}, "Extra environment variables for the trainer.", secret=True)
    distributed_timeout_minutes: float = flag(
        10.0, "Deadline of every collective, and how long the trainer may stand still before it has hung.", above=0
    )
    max_trainer_restarts: int = flag(3, "Restarts of a trainer that died or hung, in any one hour.", at_least=0)
    empty_cache_interval: int = flag(10, "Steps between releases of cached GPU memory; 0 means never.", at_least=0)
    gpu_memory_gib: float | None = flag(None, "Memory per GPU that the memory plan is checked against.", above=0)
    gpu_type: Literal["A100", "H100", "H800", "H200", "B200"] | None = flag(
        None, "The GPU that the plan and the MFU assume.", derived="this machine's, else H100"
    )
    gpu_network_gbps: float | None = flag(
        None, "Gbit/s between nodes, per GPU, that the plan assumes.", derived="400, or 200 for an A100", above=0
    )

    @property
    def engine_count(self) -> int:
        if self.rollout_external_engine_addrs:
            return len(self.rollout_external_engine_addrs)
        return self.rollout_num_gpus // self.rollout_num_gpus_per_engine


@dataclass(frozen=True)
class ParallelConfig:
    """Parallelism and batching"""

    tensor_model_parallel_size: int = flag(1, "TP: ranks that split each layer's heads and MLP.", at_least=1)
    pipeline_model_parallel_size: int = flag(1, "PP: stages that split the layers.", at_least=1)
    context_parallel_size: int = flag(1, "CP: ranks that split each micro-batch's tokens.", at_least=1)
    expert_model_parallel_size: int = flag(1, "EP: ranks that split the experts.", at_least=1)
    expert_tensor_parallel_size: int = flag(1, "Must be 1: an expert is never split.", at_least=1)
    sequence_parallel: bool = flag(False, "Split activations between layers over the TP ranks too.")
    decoder_first_pipeline_num_layers: int | None = flag(None, "Layers on the first stage.", at_least=1)
    decoder_last_pipeline_num_layers: int | None = flag(None, "Layers on the last stage.", at_least=1)
    recompute_granularity: Literal["auto", "full", "selective"] | None = flag(
        None,
        "What backward computes again. `auto`: only what each micro-batch has no room to keep. `full`: whole layers, "
        "but for attention and routing. `selective`: only what lies between a mixer's projections.",
    )
    recompute_method: Literal["uniform", "block"] | None = flag(
        None,
        "`uniform` checkpoints every run of --recompute-num-layers layers; `block` only that many layers per stage.",
        derived="uniform under full recompute",
    )
    recompute_num_layers: int | None = flag(
        None, "See --recompute-method.", derived="1 under full recompute", at_least=1
    )
    use_dynamic_batch_size: bool = flag(
        False,
        "Pack samples into micro-batches up to a token budget. That is the default, unless --micro-batch-size is "
        "given or a hook of your own sums the loss.",
    )
    max_tokens_per_gpu: int | None = flag(
        None,
        "That budget, per CP rank. A longer sample gets a micro-batch to itself.",
        at_least=1,
        derived="the planned context / CP, or less if that does not fit",
    )
    micro_batch_size: int = flag(1, "Given, it is the samples per micro-batch, in place of packing.", at_least=1)
    balance_data: bool = flag(False, "Deal micro-batches to DP ranks so that their FLOPs are even.")
    balance_by_flops: bool = flag(
        False, "Deal single samples instead, which is more even. Packing without --max-tokens-per-gpu always does."
    )
    share_prefixes: Literal["auto", "on", "off"] = flag(
        "auto",
        "Train samples that begin with the same tokens on one copy of them; results do not change. `auto` does so "
        "where it saves a tenth of a micro-batch's FLOPs. Needs micro-batches of several samples.",
    )
    log_probs_chunk_size: int = flag(-1, "Tokens per tile of the output head; -1 chooses a size.", at_least=-1)


@dataclass(frozen=True)
class EngineConfig:
    """SGLang"""

    sglang_server_concurrency: int = flag(512, "Samples in flight per engine.", at_least=1)
    sglang_router_ip: str | None = flag(None, "Use the router at this address instead of starting one.")
    sglang_router_port: int | None = flag(None, "The router's port.", at_least=1, at_most=65535)
    sglang_router_request_timeout_secs: int = flag(14400, "Deadline of one generation request.", at_least=1)
    engine_timeout_secs: float = flag(
        1800.0, "Deadline for an engine to start, take weights or answer a control request.", above=0
    )

    # Every other --sglang-* and --router-* flag with its values, as typed but with `--flag=value` split in two.
    # A repeated flag keeps its last occurrence.
    server_args: tuple[str, ...] = field(default=(), repr=False)
    router_args: tuple[str, ...] = field(default=(), repr=False)

    @property
    def deterministic(self) -> bool:
        return "--sglang-enable-deterministic-inference" in self.server_args
