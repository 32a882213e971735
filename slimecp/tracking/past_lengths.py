"""What the last rollouts of an earlier run say of the samples to come, for `slimecp plan --lengths-from`."""

from collections import deque
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from slimecp.errors import UsageError
from slimecp.planner.lengths import Lengths, tail_score
from slimecp.tracking.metrics_file import FORMAT_VERSION
from slimecp.tracking.report.records import read_records

_ROLLOUTS = 10  # lengths drift as a policy learns
_SPREAD = tuple(f"rollout/response_len/{name}" for name in ("min", "median", "mean", "max"))
_MOST_DROPPED = 0.95
_LARGEST = 1e9


def past_lengths(run: Path, groups: int, group_size: int) -> Lengths:
    """`run` is its folder or its metrics file. Its batches are taken to have had that many groups of that size."""
    rollouts = _last_rollouts(run / "metrics.jsonl" if run.is_dir() else run)

    def mean_of(name: str) -> float:
        return fmean([each[name] for each in rollouts if name in each] or [0.0])

    shortest, median, mean, longest = (max(mean_of(name), 1) for name in _SPREAD)
    with_tools, total = max(mean_of("rollout/response_lengths"), mean), mean_of("rollout/total_lengths")
    drops = fmean(
        sum(count for name, count in each.items() if name.startswith("rollout/dynamic_filter/drop_"))
        for each in rollouts
    )
    rarest = 0.5 / (groups * group_size)
    lengths = Lengths(f"the last {len(rollouts)} rollout(s) in {run}", median, shortest, longest)
    return replace(
        lengths,
        low_score=tail_score(rarest),
        high_score=tail_score(max(mean_of("rollout/truncated_ratio"), rarest)),
        prompt=max(total - with_tools, 1) if total else None,
        observed=with_tools - mean,
        dropped=min(drops / (drops + groups), _MOST_DROPPED),
        accept_length=max(accepted, 1) if (accepted := mean_of("rollout/spec_accept_length")) else None,
    ).with_mean(mean)


def _last_rollouts(path: Path) -> deque[dict[str, float]]:
    rollouts: deque[dict[str, float]] = deque(maxlen=_ROLLOUTS)
    try:
        for _, record in read_records(path, FORMAT_VERSION):
            numbers = {k: v for k, v in record.items() if isinstance(v, int | float) and 0 <= v < _LARGEST}
            if all(name in numbers for name in _SPREAD):
                rollouts.append(numbers)
    except OSError as error:
        raise UsageError(
            f"--lengths-from: cannot read {path}: {error.strerror}. Give a job's --save folder, or its --metrics-file"
        ) from None
    if not rollouts:
        raise UsageError(f"--lengths-from: {path} holds no rollout's response lengths")
    return rollouts
