"""The plan of a whole iteration at given lengths: the job's own, and the fastest jobs on its GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass

from slimecp.planner.decoding import Decoder
from slimecp.planner.fastest_job import FastJob, fastest_jobs
from slimecp.planner.hardware import gpu_of
from slimecp.planner.iteration import Iteration, estimate_iteration
from slimecp.planner.lengths import Demand, Lengths
from slimecp.planner.plan import Plan


@dataclass(frozen=True)
class IterationPlan:
    plan: Plan
    demand: Demand
    accept_length: float  # tokens that a pass of the policy is taken to give
    own: Iteration | None  # None if an engine cannot hold one sample
    exact: FastJob | None  # the fastest that samples from the job's policy; None if none fits
    fastest: FastJob | None


def plan_iteration(plan: Plan, argv: Sequence[str], lengths: Lengths) -> IterationPlan:
    """`argv` holds the job's flags. Each suggestion is parsed behind them, as the user would append it."""
    config, demand, gpu = plan.config, Demand.of(plan.config, lengths), gpu_of(plan.config)
    decoder = Decoder(config, gpu, plan.capacity, lengths.accept_length)
    own = estimate_iteration(config, decoder, demand, plan.stages)
    exact, fastest = fastest_jobs(config, argv, plan.capacity, demand, own if plan.fits else None)
    return IterationPlan(plan, demand, decoder.accept_length, own, exact, fastest)
