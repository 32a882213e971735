"""Puts the page together. Whatever a model, a data file or a plugin wrote is escaped, and the page has no script."""

import math
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from slimecp import __version__
from slimecp.errors import UsageError
from slimecp.system.durable import write_durably
from slimecp.tracking.report.charts import run_name
from slimecp.tracking.report.history import flags, history
from slimecp.tracking.report.runs import Run, read_runs
from slimecp.tracking.report.samples import sample_groups
from slimecp.tracking.report.scales import short
from slimecp.tracking.report.sections import GAP, REWARD, Sections, score_metrics

_ROLLOUTS_SHOWN, _EVALUATIONS_SHOWN = 10, 3
_SCORES_IN_SUMMARY = 4
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_HEAD = f"""<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">"""


def write_report(run_dirs: Sequence[Path | str], output: Path | str | None = None, reload_seconds: float = 0) -> Path:
    """By default it writes `report.html` beside one run's metrics, or in the working directory for several."""
    runs = read_runs(run_dirs)
    path = Path(output or (runs[0].path.parent if len(runs) == 1 else Path.cwd()))
    if path.is_dir():
        path /= "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{path} is neither a folder nor the name of an .html file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        page = _page(runs, reload_seconds).encode(errors="replace")  # a model can emit half a surrogate pair
        write_durably(path, page)  # a browser may load it at any moment
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another place with --output") from None
    return path


def _page(runs: Sequence[Run], reload_seconds: float) -> str:
    sections = Sections(runs)
    charts = {
        "Learning": sections.learning(),
        "Training": sections.training(),
        "Data sets": sections.data_sets(),
        "Stability": sections.stability(),
        "Critic and teacher": sections.critic_and_teacher(),
        "Generation": sections.generation(),
        "Engines": sections.engines(),
        "Time and memory": sections.time_and_memory(),
        "Failures": sections.failures(),
    }
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    body = [f"<h1>{title}</h1>", _summary(runs)]
    if table := history(runs):
        body.append(f"<h2>Resumes and restarts <small>marked ▼ in the charts</small></h2>{table}")
    body += [f"<h2>{heading}</h2>{_grid(figures)}" for heading, figures in charts.items() if figures]
    if samples := [_samples(index, run) for index, run in enumerate(runs) if run.samples or run.eval_samples]:
        body += ["<h2>Samples</h2>", *samples]
    if tables := flags(runs):
        body.append(f"<h2>Flags</h2>{tables}")
    if others := sections.others():
        body.append(f"<h2>Other metrics</h2><details><summary>{len(others)} charts</summary>{_grid(others)}</details>")
    body.append(f"<footer>slimecp {__version__}</footer>")
    style = files(__package__).joinpath("style.css").read_text()
    reload = f'<meta http-equiv="refresh" content="{math.ceil(reload_seconds)}">' if reload_seconds else ""
    head = f"{_HEAD}{reload}\n<title>{title} · slimecp</title>\n<style>\n{style}</style>"
    return "\n".join(["<!doctype html>", '<html lang="en">', f"<head>{head}</head>", "<body>", *body, "</body></html>"])


def _grid(figures: Sequence[str]) -> str:
    return f'<div class="charts">{"".join(figures)}</div>'


def _summary(runs: Sequence[Run]) -> str:
    trends = {REWARD: "Reward"} | {metric: metric for metric in score_metrics(runs)[:_SCORES_IN_SUMMARY]}
    columns = {"Rollouts": [f"{len(run.rollout_steps):,}" for run in runs]}
    for metric, heading in trends.items():
        series = (_values(run, metric) for run in runs)
        columns[heading] = [" → ".join(map(short, values[:1] + values[1:][-1:])) for values in series]
    columns["Largest log-prob gap"] = [short(max(gaps)) if (gaps := _values(run, GAP)) else "" for run in runs]
    columns["Time in rollouts"] = [_duration(sum(_values(run, "perf/step_time"))) for run in runs]
    columns["Unreadable lines"] = [str(run.unreadable_lines or "") for run in runs]
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    headings = "".join(f"<th>{escape(heading)}</th>" for heading in ("Run", *columns))
    rows = (
        f"<tr><td>{run_name(index, run.name)}</td>"
        f"{''.join(f'<td>{cells[index]}</td>' for cells in columns.values())}</tr>"
        for index, run in enumerate(runs)
    )
    return f'<div class="summary"><table><tr>{headings}</tr>{"".join(rows)}</table></div>'


def _values(run: Run, metric: str) -> list[float]:
    return run.curves[metric].values if metric in run.curves else []


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 90 else (1, "s")
    return f"{short(seconds / size)} {unit}" if seconds else ""


def _samples(index: int, run: Run) -> str:
    evaluations = (
        sample_groups(kept, _EVALUATIONS_SHOWN, f"Evaluation on {name}, rollouts done:", is_training=False)
        for name, kept in run.eval_samples.items()
    )
    rollouts = sample_groups(run.samples, _ROLLOUTS_SHOWN, "Rollout", is_training=True)
    return f"<h3>{run_name(index, run.name)}</h3>{rollouts}{''.join(evaluations)}"
