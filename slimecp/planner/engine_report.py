"""What a plan says of the engines: how many samples one holds, and how long a weight sync takes."""

from typing import Any

from slimecp.planner.engine_cache import EngineCache
from slimecp.planner.hardware import gpu_of
from slimecp.planner.plan import Plan
from slimecp.planner.weight_sync import bucket_bytes, sync_seconds


def engine_json(plan: Plan) -> dict[str, Any]:
    config = plan.config
    if config.debug.debug_train_only:
        return {}
    cache, sync = EngineCache.of(config), plan.stages[0].phases["weight_sync"]
    free = plan.capacity - sync.total + sync.working
    figures: dict[str, Any] = {"engine_full_length_samples": cache.samples(plan.context.length, plan.capacity)}
    if cache.state_bytes:
        figures["engine_mamba_full_memory_ratio"] = cache.ratio
    if pinned := cache.pinned_for_routing(plan.capacity):
        figures["engine_routing_host_gib"] = round(pinned / 2**30, 2)
    if config.cluster.update_weight_transport != "disk":
        figures["weight_sync_bucket_mib"] = bucket_bytes(config, free) / 2**20
        figures["estimated_weight_sync_seconds"] = round(sync_seconds(config, gpu_of(config), free), 2)
    return figures


def engine_lines(plan: Plan) -> list[str]:
    figures = engine_json(plan)
    if not figures:
        return []
    samples, gpus = figures["engine_full_length_samples"], plan.config.cluster.rollout_num_gpus_per_engine
    line = f"Engine       holds {samples:,} full-length sample(s) at once on its {gpus} GPU(s)"
    if ratio := figures.get("engine_mamba_full_memory_ratio"):
        line += f"; recurrent states get {ratio / (1 + ratio):.0%} of its cache"
    lines = [line + ("" if samples else ". Raise --rollout-num-gpus-per-engine")]
    if pinned := figures.get("engine_routing_host_gib"):
        lines.append(
            f"             Routing replay pins {pinned:.1f} GiB of host memory for each of its GPUs; "
            "--sglang-max-total-tokens lowers that"
        )
    if "estimated_weight_sync_seconds" in figures:
        seconds, bucket = figures["estimated_weight_sync_seconds"], figures["weight_sync_bucket_mib"]
        lines.append(f"Weight sync  an estimated {seconds:.1f} s, in buckets of {bucket:,g} MiB")
    return lines
