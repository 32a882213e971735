"""Which charts the page shows, and in what order."""

import re
from collections.abc import Callable, Sequence

from slimecp.tracking.report.charts import COLOURS, bar_chart, line_chart, stacked_chart
from slimecp.tracking.report.iterations import time_by_part
from slimecp.tracking.report.runs import ROLLOUT_AXIS, Curve, Run

REWARD, GAP = "rollout/raw_reward", "train/train_rollout_logprob_abs_diff"
_SCORE = re.compile(r"eval/(?!.*-(?:truncated_ratio|pass@\d+)$)[^/]+")
_DROPS = "rollout/dynamic_filter/drop_"
_COUNTED_UNLESS_ZERO = (_DROPS, "rollout/zero_std/", "rollout/failed_groups", "rollout/aborted_groups")
_TIME, _PEAK = re.compile(r"perf/(\w+)_time"), re.compile(r"memory/(\w+)_peak_gib")
_OVERLAPPING_TIMES = ("step", "train", "train_wait", "gather_weights")  # sums or parts of other phases
_SPAN_MAGNITUDES = (GAP, "train/grad_norm")
_MOST_OTHER_METRICS = 150
_BY_SOURCE = {
    "raw_reward": "Reward",
    "share": "Share of the batch",
    "response_len": "Mean response length",
    "truncated_ratio": "Share truncated",
}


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
        return self._lines(
            {REWARD: "Reward", "rollout/raw_reward_unfiltered": "Reward before filtering"}
            | self._titled(r"rollout/reward/(.+)", "Reward part: {}")
            | scores
            | self._titled(r"eval/([^/]+)/reward/(.+)", "Reward part on {}: {}")
        )

    def training(self) -> list[str]:
        return self._lines(
            {
                "train/loss": "Loss",
                "train/lr-pg_0": "Learning rate",
                "train/entropy_loss": "Entropy",
                "train/mtp_loss": "MTP head's loss",
            }
        )

    def data_sets(self) -> list[str]:
        """One run's sets share a chart. Of several runs, each set has its own."""
        charts = []
        for quantity, title in _BY_SOURCE.items():
            names = self._titled(f"rollout/source/(.+)/{quantity}", "{}")
            if len(self._runs) > 1 or not 0 < len(names) <= COLOURS:
                charts += self._lines({metric: f"{title}: {name}" for metric, name in names.items()})
                continue
            sets = list(self._sets())
            curves = {sets.index(name): _curve(self._runs[0], metric) for metric, name in names.items()}
            charts.append(line_chart(f"{title} by set", f"rollout/source/<set>/{quantity}", curves, labels=sets))
            for metric in names:
                del self._not_drawn[metric]
        return charts

    def stability(self) -> list[str]:
        return self._lines(
            {
                GAP: "Log-prob gap between trainer and engines",
                "train/grad_norm": "Gradient norm",
                "train/kl_loss": "KL to the reference",
                "train/pg_clipfrac": "Share of tokens clipped",
                "rollout/fully_async/avg_staleness": "Mean staleness, in weight updates",
                "rollout/fully_async/max_staleness": "Largest staleness, in weight updates",
            }
            | self._titled(r"\w+/(.*routing.*)", "Routing replay: {}")
        )

    def critic_and_teacher(self) -> list[str]:
        return self._lines(
            {
                "train/critic-value_loss": "Critic's value loss",
                "train/critic-value_clipfrac": "Share of values clipped",
                "train/critic-grad_norm": "Critic's gradient norm",
                "train/critic-lr-pg_0": "Critic's learning rate",
                "rollout/values": "Mean value",
            }
            | self._titled(r"\w+/opd_reverse_kl", "Reverse KL to the teacher")
        )

    def generation(self) -> list[str]:
        lengths = {
            "rollout/response_len/mean": "Mean response length, tokens",
            "rollout/response_len/max": "Longest response, tokens",
            "rollout/response_lengths": "Mean response length with masked tokens",  # the two above leave those out
            "rollout/truncated_ratio": "Share of responses truncated",
        }
        return self._lines(lengths | self._titled(f"{_DROPS}(.*)", "Groups dropped: {}"))

    def engines(self) -> list[str]:
        return self._lines(
            {
                "rollout/engine/tokens_per_sec": "Tokens generated per second",
                "rollout/engine/running_requests": "Requests running",
                "rollout/engine/queued_requests": "Requests queued",
                "rollout/engine/cache_use_mean": "Mean cache use",
                "rollout/engine/cache_use_max": "Highest cache use",
                "rollout/engine/retractions": "Retractions",
                "rollout/prefix_cache_hit_rate": "Share of prompt tokens found cached",
                "rollout/spec_accept_length": "Accept length, tokens per pass",
                "rollout/spec_accept_rate": "Share of draft tokens accepted",
            }
        )

    def failures(self) -> list[str]:
        titles = self._titled(r"health/(\w+)_restarts", "Restarts so far: {}")
        titles |= {"rollout/failed_groups": "Groups that failed", "rollout/aborted_groups": "Groups aborted"}
        titles |= {"train/skipped": "Steps skipped as not finite"}
        return self._lines({metric: title for metric, title in titles.items() if self._ever_above_zero(metric)})

    def time_and_memory(self) -> list[str]:
        times = self._by_phase(_TIME, lambda run, values: sum(values) / max(len(run.rollout_steps), 1))
        times = {phase: bars for phase, bars in times.items() if phase not in _OVERLAPPING_TIMES}
        peaks = self._by_phase(_PEAK, lambda _, values: max(values))
        return [
            *(
                stacked_chart("Where the time went, seconds", run.name if len(self._runs) > 1 else "wall time", parts)
                for run in self._runs
                if (parts := time_by_part(run))
            ),
            *([bar_chart("Time by phase, mean seconds per rollout", "perf/<phase>_time", times)] if times else []),
            *([bar_chart("Peak memory by phase, GiB", "memory/<phase>_peak_gib", peaks)] if peaks else []),
            *self._lines(
                {
                    "perf/step_time": "Seconds per rollout",
                    "perf/actor_train_tok_per_s": "Tokens trained per second",
                    "perf/actor_train_mfu": "Model FLOPs utilisation",
                    "perf/non_generation_time/mean": "Mean seconds of a sample outside the engines",
                    "perf/non_generation_time/max": "Most seconds of a sample outside the engines",
                    "memory/reserved_max_gib": "Reserved memory, GiB",
                }
            ),
        ]

    def others(self) -> list[str]:
        """What the methods called before it have not drawn."""
        return self._lines({metric: metric for metric in sorted(self._not_drawn)[:_MOST_OTHER_METRICS]})

    def _titled(self, pattern: str, title: str) -> dict[str, str]:
        """Titles for the metrics that match, filled with the pattern's groups."""
        matches = (re.fullmatch(pattern, metric, re.DOTALL) for metric in self._not_drawn)
        return {match[0]: title.format(*match.groups()) for match in matches if match}

    def _sets(self) -> dict[str, None]:
        """In one order for all charts, so that each keeps its colour."""
        matches = (re.fullmatch(r"rollout/source/(.+)/\w+", metric, re.DOTALL) for metric in _metrics(self._runs))
        return dict.fromkeys(match[1] for match in matches if match)

    def _ever_above_zero(self, metric: str) -> bool:
        return any(metric in run.curves and any(run.curves[metric].values) for run in self._runs)

    def _lines(self, titles: dict[str, str]) -> list[str]:
        charts = []
        for metric, title in titles.items():
            if curves := {index: _curve(run, metric) for index, run in enumerate(self._runs) if metric in run.curves}:
                charts.append(line_chart(title, metric, curves, metric in _SPAN_MAGNITUDES))
                self._not_drawn.pop(metric, None)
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
    """As it is drawn: the files count rollouts from 0, and the page from 1, as the console does."""
    curve = run.curves[metric]
    points, first = curve.points, int(curve.axis == ROLLOUT_AXIS)
    if metric.startswith(_COUNTED_UNLESS_ZERO):
        points = sorted((dict.fromkeys(run.rollout_steps, 0.0) | dict(points)).items())
    marks = [(step + first, text) for step, text in run.marks(curve.axis)]
    return Curve(curve.axis, [(step + first, value) for step, value in points], marks)
