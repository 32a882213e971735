"""How long Megatron's one-forward-one-backward (1F1B) schedule takes, given what each micro-batch costs each stage."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PipelineRun:
    time: float  # in the unit of the costs
    idle: float  # the share of that time in which a stage waits, averaged over the stages


def simulate_pipeline(forward: Sequence[Sequence[float]], backward: Sequence[Sequence[float]]) -> PipelineRun:
    """Both are [stage][micro-batch], in the order run. Sending between stages takes no time."""
    stages, count = len(forward), len(forward[0])
    clocks = [0.0] * stages
    # When a micro-batch last left a stage. It visits them in turn, so that is also when the next one may start.
    ready = [0.0] * count

    def run(stage: int, micro_batch: int, costs: Sequence[Sequence[float]]) -> None:
        if 0 <= micro_batch < count:
            clocks[stage] = ready[micro_batch] = max(clocks[stage], ready[micro_batch]) + costs[stage][micro_batch]

    # A stage is as many forward passes ahead of its backward passes as there are stages after it.
    for turn in range(1 - stages, count):
        for stage in range(stages):
            run(stage, turn + stages - 1 - stage, forward)
        for stage in reversed(range(stages)):
            run(stage, turn, backward)
    time, busy = max(clocks), sum(map(sum, forward)) + sum(map(sum, backward))
    return PipelineRun(time, 1 - busy / (stages * time) if time else 0.0)


def run_in_order(costs: Sequence[float], stage_shares: Sequence[float]) -> PipelineRun:
    """For micro-batches whose forward costs the stages divide in fixed shares. Backward costs twice the forward."""
    forward = [[cost * share for cost in costs] for share in stage_shares]
    return simulate_pipeline(forward, [[2 * cost for cost in stage] for stage in forward])


def busiest_order(costs: Sequence[float], stage_shares: Sequence[float]) -> list[int]:
    """Positions in `costs`, in an order that keeps the stages busy.

    A stage waits whenever neighbouring micro-batches differ, and while the first enters and the last leaves. So the
    costs rise and then fall. Candidates differ in how many lie on each slope, and the simulation picks one.
    """
    rising = sorted(range(len(costs)), key=costs.__getitem__)
    orders = [list(range(len(costs))), rising, rising[::-1]]
    for period in (2, 3, 4):
        for phase in range(period):
            few, many = rising[phase::period], [item for n, item in enumerate(rising) if n % period != phase]
            orders += [few + many[::-1], many + few[::-1]]
    return min(orders, key=lambda order: run_in_order([costs[item] for item in order], stage_shares).time)
