"""The sizes of a weight sync: its buckets, the memory that it needs, and an estimate of its time."""

import functools
import math

from slimecp.blocks import Architecture, Moe
from slimecp.blocks.model_table import weight_table
from slimecp.blocks.table import Split
from slimecp.config import Config
from slimecp.planner.engine_weights import engine_weight_bytes
from slimecp.planner.hardware import Gpu
from slimecp.planner.parameters import ParameterCounts

LARGEST_BUCKET = 2 << 30  # an engine on other GPUs must find room for one too
_BUCKETS_OF_ROOM = 10  # four are alive at once, beside the largest tensor and its packed copy
# Assumed, not measured.
_LINK_EFFICIENCY = 0.7
_SECONDS_PER_BUCKET = 0.02  # a request, and the opening of a handle or a broadcast
_SECONDS_PER_TENSOR = 2e-4  # SGLang finds each tensor's parameter in Python
_SECONDS_PER_EXPERT = 3e-5  # and copies a fused tensor's experts one by one


def bucket_bytes(config: Config, free: int) -> int:
    """--update-weight-buffer-size if given. Else that default, doubled while `free` bytes leave room."""
    size = config.cluster.update_weight_buffer_size
    if "update_weight_buffer_size" not in config.given:
        while 2 * size <= min(LARGEST_BUCKET, free // _BUCKETS_OF_ROOM):
            size *= 2
    return size


def sends_fused_experts(config: Config) -> bool:
    """SGLang takes all of a layer's experts in one tensor for Qwen3.5 alone. A huge one would cost too much room."""
    moe = config.architecture.find(Moe)
    if config.architecture.family != "qwen3_5" or moe is None:
        return False
    return config.dtype_bytes * 2 * moe.shape.experts * moe.shape.expert_size * moe.hidden_size <= LARGEST_BUCKET


def sync_peak(config: Config, counts: ParameterCounts, first: bool) -> int:
    """Bytes on a rank of the `first` stage or a later one, with the smallest buckets; larger ones use spare room."""
    width, stages = config.dtype_bytes, config.parallel.pipeline_model_parallel_size
    bucket = min(config.cluster.update_weight_buffer_size, width * counts.total)
    exchanged = min(bucket, width * counts.total // stages) if config.world_size > 1 else 0
    if not (first or config.cluster.colocate):
        return exchanged
    largest = max(width * counts.embedding, bucket)  # the embedding, which comes first, may be a bucket of its own
    following = min(bucket, width * counts.total - largest)
    exchanged = min(exchanged, following)
    experts = width * counts.largest_experts * sends_fused_experts(config)
    # A bucket's tensors are alive beside their packed copy, while the bucket before it is on its way.
    # The output matrix comes last, unless a draft's exchange has already begun.
    model = config.architecture
    beside_the_head = 0 if model.tied_embeddings else following + exchanged * model.trains_draft
    peak = max(2 * largest + max(exchanged, beside_the_head), max(largest + 2 * following, 3 * experts) + exchanged)
    # Single experts are small. One that lands in the segment of a bucket that was shared keeps all of it from reuse.
    singly = model.find(Moe) is not None and not experts
    return peak + following * (singly and config.cluster.colocate)


def sync_seconds(config: Config, gpu: Gpu, free: int) -> float:
    """Gathering overlaps delivery, so the slower of the two counts. Pausing and moving memory are left out."""
    cluster, parallel = config.cluster, config.parallel
    total, held = engine_weight_bytes(config), config.dtype_bytes * ParameterCounts(config.architecture).total
    stages, node = parallel.pipeline_model_parallel_size, cluster.actor_num_gpus_per_node
    cuts = math.lcm(parallel.tensor_model_parallel_size, parallel.expert_model_parallel_size)
    team = math.gcd(config.world_size // stages, math.lcm(cuts, node))
    between_stages = gpu.network if cluster.actor_num_nodes > 1 else gpu.nvlink
    within_team = gpu.nvlink if team <= node else min(gpu.nvlink, node * gpu.network)
    gathering = (
        held / team / gpu.host_link * cluster.offload_train
        + total / team / between_stages * (stages > 1)
        + total * (team - 1) / team / within_team
        + 4 * total / gpu.memory_speed  # read and written once into tensors, and once into buckets
    )
    loading = _loading_seconds(config.architecture, sends_fused_experts(config))
    travel = 0 if cluster.colocate else total / gpu.network
    requests = math.ceil(total / bucket_bytes(config, free)) * _SECONDS_PER_BUCKET
    return max(gathering / _LINK_EFFICIENCY, travel / _LINK_EFFICIENCY + requests + loading)


@functools.cache
def _loading_seconds(model: Architecture, fused: bool) -> float:
    per_expert = _SECONDS_PER_EXPERT if fused else _SECONDS_PER_TENSOR
    return sum(
        len(entry.tensors) * (per_expert if entry.split is Split.EXPERTS else _SECONDS_PER_TENSOR)
        for entry in weight_table(model)
    )
