"""The time model's part of a plan, for people and as JSON."""

from dataclasses import asdict
from typing import Any

from slimecp.planner import links, step_time
from slimecp.planner.estimate import GIB
from slimecp.planner.host import host_bound_tokens
from slimecp.planner.plan import Plan

_PARTS = {
    "compute": "forward and backward",
    "recomputation": "recomputation",
    "communication": "exposed communication",
    "pipeline_idle": "pipeline idle",
    "log_prob_passes": "log-prob passes",
    "optimizer": "optimizer and its exchanges",
    "critic": "critic",
}


def time_json(plan: Plan) -> dict[str, Any]:
    time, fastest = plan.time, plan.fastest
    return {
        "estimated_step": {
            "seconds": round(time.seconds, 3),
            "parts_seconds": {name: round(seconds, 3) for name, seconds in asdict(time.parts).items()},
            "mfu": round(time.mfu, 4),
            "executed_over_model_flops": round(time.executed_over_model_flops, 4),
            "samples": time.samples,
            "micro_batches": time.micro_batches,
            "gpu": time.gpu.name,
            "basis": _basis(plan),
        },
        "host_bound_below_tokens": host_bound_tokens(plan.config),
        "unpacked_cost": plan.unpacked_cost and asdict(plan.unpacked_cost),
        "fastest": fastest
        and {
            "flags": fastest.flags,
            "peak_gib": round(fastest.peak / GIB, 3),
            "estimated_step_seconds": round(fastest.seconds, 3),
        },
        "suggestion_details": [
            {
                "peak_gib": round(each.peak / GIB, 3),
                "estimated_step_seconds": round(each.seconds, 3),
                "caveat": each.caveat or None,
            }
            for each in plan.suggestions
        ],
    }


def time_lines(plan: Plan) -> list[str]:
    time = plan.time
    lines = [f"Estimated step time{'' if plan.fits else ', if it did fit'}: {time.seconds:,.1f} s"]
    for name, seconds in asdict(time.parts).items():
        lines += [f"  {_PARTS[name]:<28}{seconds:>9,.1f} s{seconds / time.seconds:>6.0%}"] * (seconds > 1e-9)
    rates = f"Estimated MFU {time.mfu:.0%}; executed over model FLOPs {time.executed_over_model_flops:.2f}."
    return [*lines, rates, _basis(plan), *_host_lines(plan)]


def _host_lines(plan: Plan) -> list[str]:
    least = host_bound_tokens(plan.config)
    waiting = f"On a micro-batch of under about {least:,} tokens the GPU waits for the host."
    if cost := plan.unpacked_cost:
        size, ratio = plan.config.parallel.micro_batch_size, cost.seconds / cost.packed_seconds
        return [
            f"{waiting} With samples of {cost.sample_len:,} tokens, --micro-batch-size {size} makes a step an "
            f"estimated {ratio:.2f}x as long as packing does "
            f"({cost.seconds:,.1f} s against {cost.packed_seconds:,.1f} s)."
        ]
    return [f"{waiting} A larger --max-tokens-per-gpu helps, if it fits."] * (plan.work.micro_batch_tokens < least)


def fastest_lines(plan: Plan) -> list[str]:
    """For a job that fits. Otherwise the suggestions name it."""
    fastest = plan.fastest
    if not (fastest and fastest.flags):
        return ["By the estimate, this is the fastest layout that fits on these GPUs."]
    gain = plan.time.seconds / fastest.seconds
    return [
        f"The fastest layout that fits on these GPUs is an estimated {gain:.2f}x as fast "
        f"({fastest.seconds:,.1f} s, {fastest.peak / GIB:.1f} GiB). Append:",
        f"  {fastest.flags}",
    ]


def _basis(plan: Plan) -> str:
    time = plan.time
    return (
        f"An estimate, not a timing: {time.samples} samples of {plan.context.length:,} tokens on {time.gpu.name}s, "
        f"with products at {step_time.PRODUCT_EFFICIENCY:.0%} of rated speed, attention at "
        f"{step_time.ATTENTION_EFFICIENCY:.0%} and links at {links.LINK_EFFICIENCY:.0%}."
    )
