"""Which charts the page shows, and in what order."""

import re
from collections.abc import Callable, Sequence

from slimecp.tracking.report.charts import bar_chart, line_chart
from slimecp.tracking.report.runs import Curve, Run

REWARD, GAP = "rollout/raw_reward", "train/train_rollout_logprob_abs_diff"
_SCORE = re.compile(r"eval/(?!.*-(?:truncated_ratio|pass@\d+)$)[^/]+")
_DROPS = "rollout/dynamic_filter/drop_"
_TIME, _PEAK = re.compile(r"perf/(\w+)_time"), re.compile(r"memory/(\w+)_peak_gib")
_OVERLAPPING_TIMES = ("step", "train", "train_wait", "gather_weights")  # sums or parts of other phases
_SPAN_MAGNITUDES = (GAP, "train/grad_norm")
_MOST_OTHER_METRICS = 150


def score_metrics(runs: Sequence[Run]) -> list[str]:
    """The mean reward of each evaluation set, and the validation losses."""
    return [metric for metric in _metrics(runs) if _SCORE.fullmatch(metric)]


class Sections:
    """Each method gives the charts that have data."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._not_drawn = dict.fromkeys(_metrics(runs))

    def learning(self) -> list[str]:
        scores = {metric: f"Evaluation: {metric.removeprefix('eval/')}" for metric in score_metrics(self._runs)}
        return self._lines({REWARD: "Reward", **scores, "train/loss": "Loss", "train/entropy_loss": "Entropy"})

    def stability(self) -> list[str]:
        return self._lines(
            {
                GAP: "Log-prob gap between trainer and engines",
                "train/grad_norm": "Gradient norm",
                "train/kl_loss": "KL to the reference",
                "train/pg_clipfrac": "Share of tokens clipped",
            }
        )

    def generation(self) -> list[str]:
        lengths = {
            "rollout/response_lengths": "Mean response length, tokens",
            "rollout/response_len/max": "Longest response, tokens",
            "rollout/truncated_ratio": "Share of responses truncated",
        }
        drops = {m: f"Groups dropped: {m.removeprefix(_DROPS)}" for m in self._not_drawn if m.startswith(_DROPS)}
        return self._lines(lengths | drops)

    def time_and_memory(self) -> list[str]:
        times = self._by_phase(_TIME, lambda run, values: sum(values) / max(len(run.rollout_steps), 1))
        times = {phase: bars for phase, bars in times.items() if phase not in _OVERLAPPING_TIMES}
        peaks = self._by_phase(_PEAK, lambda _, values: max(values))
        return [
            *([bar_chart("Time by phase, mean seconds per rollout", "perf/<phase>_time", times)] if times else []),
            *([bar_chart("Peak memory by phase, GiB", "memory/<phase>_peak_gib", peaks)] if peaks else []),
            *self._lines(
                {
                    "perf/step_time": "Seconds per rollout",
                    "perf/actor_train_tok_per_s": "Tokens trained per second",
                    "memory/reserved_max_gib": "Reserved memory, GiB",
                }
            ),
        ]

    def others(self) -> list[str]:
        """What the methods called before it have not drawn."""
        return self._lines({metric: metric for metric in sorted(self._not_drawn)[:_MOST_OTHER_METRICS]})

    def _lines(self, titles: dict[str, str]) -> list[str]:
        charts = []
        for metric, title in titles.items():
            if curves := {index: _curve(run, metric) for index, run in enumerate(self._runs) if metric in run.curves}:
                charts.append(line_chart(title, metric, curves, metric in _SPAN_MAGNITUDES))
                del self._not_drawn[metric]
        return charts

    def _by_phase(
        self, pattern: re.Pattern[str], reduce: Callable[[Run, list[float]], float]
    ) -> dict[str, dict[int, float]]:
        rows: dict[str, dict[int, float]] = {}
        for index, run in enumerate(self._runs):
            for metric, curve in run.curves.items():
                if (phase := pattern.fullmatch(metric)) and curve.values:
                    rows.setdefault(phase[1], {})[index] = reduce(run, curve.values)
        return rows


def _metrics(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(metric for run in runs for metric in run.curves))


def _curve(run: Run, metric: str) -> Curve:
    curve = run.curves[metric]
    if not metric.startswith((_DROPS, "rollout/zero_std/")):
        return curve
    counts = dict(curve.points)  # logged only when they are not zero
    return Curve(curve.axis, sorted((dict.fromkeys(run.rollout_steps, 0.0) | counts).items()))
