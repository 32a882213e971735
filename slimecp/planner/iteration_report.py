"""What a plan says of the whole iteration and of the fastest job, for people and as JSON."""

import math
from typing import Any

from slimecp.config.engine_groups import policy_engine_count
from slimecp.planner.engine_changes import total_gpus
from slimecp.planner.fastest_job import FastJob
from slimecp.planner.iteration import Iteration, generates, streams
from slimecp.planner.iteration_plan import IterationPlan
from slimecp.planner.plan import Plan


def iteration_json(whole: IterationPlan | None) -> dict[str, Any]:
    figures: dict[str, Any] = {"estimated_iteration": None, "fastest_iteration": None}
    if whole and whole.own:
        figures["estimated_iteration"] = _seconds(whole.own) | {"basis": _basis(whole, whole.own)}
    if whole and (fastest := whole.fastest):
        details = {"policy_changes": fastest.policy_changes, "exact": whole.exact and _job(whole.exact)}
        figures["fastest_iteration"] = _job(fastest) | details
    return figures


def _job(job: FastJob) -> dict[str, Any]:
    return {"flags": job.change.flags, **_seconds(job.iteration)}


def _seconds(iteration: Iteration) -> dict[str, Any]:
    parts = {f"{name}_seconds": getattr(iteration, name) for name in ("generation", "training", "sync")}
    figures = {"seconds": iteration.seconds, **parts, "running_samples_per_engine": iteration.running}
    return {name: round(value, 3) for name, value in figures.items()}


def iteration_lines(plan: Plan, whole: IterationPlan | None) -> list[str]:
    if whole is None:
        return ["For the whole iteration, give --median-response-len or --lengths-from."] * generates(plan.config)
    if (own := whole.own) is None:
        return ["No estimate of the iteration: an engine cannot hold one sample.", *_advice(whole)]
    lines = [f"Estimated iteration{'' if plan.fits else ', if it did fit'}: {own.seconds:,.1f} s"]
    for name, seconds in (("generation", own.generation), ("training", own.training), ("weight sync", own.sync)):
        lines += [f"  {name:<28}{seconds:>9,.1f} s{seconds / own.seconds:>6.0%}"] * bool(seconds)
    if streams(plan.config):
        lines.append("Generation and training overlap.")
    elif own.generation and own.training and not (plan.config.cluster.colocate or plan.config.rollout.fully_async):
        lines.append(f"Under train_async.py they overlap, for {max(own.generation, own.training) + own.sync:,.1f} s.")
    return [*lines, _basis(whole, own), *_advice(whole)]


def _advice(whole: IterationPlan) -> list[str]:
    exact, fastest = whole.exact, whole.fastest
    own, gpus = whole.own, f"the same {total_gpus(whole.plan.config):,} GPU(s)"

    def offer(heading: str, job: FastJob) -> list[str]:
        gain = f", {own.seconds / job.iteration.seconds:.2f}x as fast" if own else ""
        return [f"{heading} takes an estimated {job.iteration.seconds:,.1f} s{gain}. Append:", f"  {job.change.flags}"]

    if fastest is None:
        return [f"No job that the planner tried fits on {gpus}."]
    lines = []
    if exact and exact.change.values:
        lines += offer(f"With the same sampling policy, the fastest job on {gpus}", exact)
    elif exact:
        lines.append(f"By the estimate, no job with the same sampling policy is faster on {gpus}.")
    if fastest is not exact:
        lines += offer("If the sampling policy may change, the fastest", fastest)
        lines += ["Of those, these change it:"] * bool(fastest.policy_changes)
        lines += [f"  {flags}: {how}" for flags, how in fastest.policy_changes.items()]
    if any(job and "mtp_num_layers" in job.change.values for job in (exact, fastest)):
        lines.append("The MTP flags need a checkpoint that holds the head's mtp.* tensors.")
    return lines


def _basis(whole: IterationPlan, own: Iteration) -> str:
    config, demand, lengths = whole.plan.config, whole.demand, whole.demand.lengths
    text = (
        f"An estimate, not a timing: {demand.kept:,} groups of {demand.group_size:,}, with prompts of "
        f"{math.ceil(demand.prompt):,} tokens and responses of a median {min(lengths.median, demand.limit):,.0f} "
        f"and a mean {demand.moments[0]:,.0f} ({lengths.source})."
    )
    if not own.generation:
        return text
    text += f" Each of {policy_engine_count(config):,} engine(s) runs {own.running:,.1f} samples on average."
    if whole.accept_length > 1:
        text += f" The draft is taken to give {whole.accept_length:.1f} tokens a pass."
    if lengths.dropped or config.hooks.dynamic_sampling_filter_path:
        text += f" The filter is taken to drop {lengths.dropped:.0%} of the groups."
    return text + " Time in tools and rewards is left out."
