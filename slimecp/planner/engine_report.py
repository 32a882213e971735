"""What a plan says of the engines: how many samples one holds, and how long a weight sync takes."""

from typing import Any

from slimecp.config import Config
from slimecp.config.engine_groups import engine_groups
from slimecp.planner.engine_cache import EngineCache
from slimecp.planner.hardware import gpu_of
from slimecp.planner.plan import Plan
from slimecp.planner.weight_sync import bucket_bytes, sync_seconds


def engine_json(plan: Plan) -> dict[str, Any]:
    config = plan.config
    if config.debug.debug_train_only:
        return {}
    groups = engine_groups(config)
    cache, sync = EngineCache.of(groups[0] if config.fleets.models else config), plan.stages[0].phases["weight_sync"]
    free = plan.capacity - sync.total + sync.working
    figures: dict[str, Any] = {"engine_full_length_samples": cache.samples(plan.context.length, plan.capacity)}
    if len(groups) > 1:
        figures["engine_groups"] = [_group_json(group, plan) for group in groups]
    if cache.state_bytes:
        figures["engine_mamba_full_memory_ratio"] = cache.ratio
    if pinned := cache.pinned_for_routing(plan.capacity):
        figures["engine_routing_host_gib"] = round(pinned / 2**30, 2)
    if config.cluster.update_weight_transport != "disk":
        figures["weight_sync_bucket_mib"] = bucket_bytes(config, free) / 2**20
        figures["estimated_weight_sync_seconds"] = round(sync_seconds(config, gpu_of(config), free), 2)
    return figures


def _group_json(group: Config, plan: Plan) -> dict[str, Any]:
    return {
        "name": group.fleets.name or "policy",
        "engines": group.cluster.engine_count,
        "gpus_per_engine": group.cluster.rollout_num_gpus_per_engine,
        "full_length_samples": group.known_architecture
        and EngineCache.of(group).samples(plan.context.length, plan.capacity),
    }


def engine_lines(plan: Plan) -> list[str]:
    figures = engine_json(plan)
    if not figures:
        return []
    samples, gpus = figures["engine_full_length_samples"], plan.config.cluster.rollout_num_gpus_per_engine
    line = f"Engine       holds {samples:,} full-length sample(s) at once on its {gpus} GPU(s)"
    if ratio := figures.get("engine_mamba_full_memory_ratio"):
        line += f"; recurrent states get {ratio / (1 + ratio):.0%} of its cache"
    lines = [line + ("" if samples else ". Raise --rollout-num-gpus-per-engine")]
    for group in figures.get("engine_groups", ()):
        held = group["full_length_samples"]
        room = "whose memory is not estimated for this family" if held is None else f"each holding {held:,}"
        lines.append(
            f"{'':13}{group['name']}: {group['engines']} engine(s) of {group['gpus_per_engine']} GPU(s), {room}"
        )
    if pinned := figures.get("engine_routing_host_gib"):
        lines.append(
            f"             Routing replay pins {pinned:.1f} GiB of host memory for each of its GPUs; "
            "--sglang-max-total-tokens lowers that"
        )
    if "estimated_weight_sync_seconds" in figures:
        seconds, bucket = figures["estimated_weight_sync_seconds"], figures["weight_sync_bucket_mib"]
        lines.append(f"Weight sync  an estimated {seconds:.1f} s, in buckets of {bucket:,g} MiB")
    return lines
