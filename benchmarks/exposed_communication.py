"""The time model's exposed communication in one micro-batch of the reference job. An estimate: nothing is run.

Usage: python -m benchmarks.exposed_communication
"""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks.tables import table
from harness.shapes import REFERENCE_JOB, qwen35_shapes
from slimecp.blocks import Exchange
from slimecp.config import parse_config
from slimecp.planner.hardware import DEFAULT_GPU
from slimecp.planner.plan import Plan, make_plan
from slimecp.planner.recomputation import flagged_runs
from slimecp.planner.shapes import RankShape
from slimecp.planner.step_time import Clock


def exposed_ms(plan: Plan, overlapped: bool, keeping: bool = True) -> float:
    """Without our overlaps there are still Megatron's: the two exchanges of a column-parallel layer's backward."""
    config, share = plan.config, RankShape(plan.config, plan.work).share
    counts = (Counter(spec.exchanges(share)) for spec in config.architecture.specs)
    megatrons = {
        each for count in counts for each in count if each.group == "tp" and each.backward and count[each] == 2
    }

    def cover(exchange: Exchange) -> float:
        return exchange.cover if overlapped or exchange in megatrons else 0

    stages = [each if keeping else replace(each, runs=flagged_runs(config, each.layers)) for each in plan.stages]
    step = Clock(config, DEFAULT_GPU, cover).step(config, plan.context.length, stages)
    return 1e3 * step.parts.communication / step.micro_batches


def rows(folder: Path) -> list[dict]:
    job = ["--hf-checkpoint", str(qwen35_shapes(folder, "27B")), *REFERENCE_JOB.split()]
    full, auto = (make_plan(parse_config([*job, "--recompute-granularity", how], "plan")) for how in ("full", "auto"))
    cases = {"full, keeping nothing": (full, False), "full": (full, True), "auto": (auto, True)}
    return [
        {
            "recomputation": name,
            "without overlap, ms": exposed_ms(plan, False, keeping),
            "with, ms": exposed_ms(plan, True, keeping),
        }
        for name, (plan, keeping) in cases.items()
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shapes:
        print(table(rows(Path(shapes))))
