"""Splits each rollout's wall time into parts that add up to it."""

from slimecp.tracking.report.runs import Run

_ONE_AT_A_TIME = {"training": "train", "packing": "data_preprocess", "sync": "update_weights", "saving": "save_model"}


def time_by_part(run: Run) -> dict[float, dict[str, float]]:
    """By the rollout's number. Generation that ran during another part is not counted: it cost no time."""

    def seconds(phase: str) -> dict[float, float]:
        curve = run.curves.get(f"perf/{phase}_time")
        return {step: max(value, 0) for step, value in curve.points if value} if curve else {}

    phases = {part: seconds(phase) for part, phase in _ONE_AT_A_TIME.items()}
    generation, evaluation, rollouts = seconds("rollout"), seconds("eval"), {}
    for step, total in seconds("step").items():
        parts = {part: by_step.get(step, 0.0) for part, by_step in phases.items()}
        rest = max(total - sum(parts.values()), 0)
        waited = min(generation.get(step, 0.0), rest)
        parts |= {"evaluation": evaluation.get(step + 1, 0.0), "other": rest - waited}
        rollouts[step + 1] = {"generation": waited, **parts}
    return rollouts
