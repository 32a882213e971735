"""The tables of the runs' launches and restarts, and of their flags."""

import time
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from slimecp.tracking.report.charts import run_name
from slimecp.tracking.report.runs import Run

_MOST_EVENTS = 100  # of each run


def history(runs: Sequence[Run]) -> str:
    """Empty if no run was ever interrupted."""
    if all(len(run.events) < 2 and not any(event.notes for event in run.events) for run in runs):
        return ""
    rows = (
        [
            *([run_name(index, run.name)] if len(runs) > 1 else []),
            time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(event.time)),
            event.summary,
            f"<code>{escape('\n'.join(event.notes))}</code>",
        ]
        for index, run in enumerate(runs)
        for event in run.events[-_MOST_EVENTS:]
    )
    return _table([*["Run"] * (len(runs) > 1), "Time", "Event", "What changed, or why"], rows)


def flags(runs: Sequence[Run]) -> str:
    """Of each run's last launch. Of several runs, those that differ come first."""
    launches = {index: event for index, run in enumerate(runs) for event in run.events if event.given}
    if not launches:
        return ""
    values = {index: {**event.defaults, **event.given} for index, event in launches.items()}
    names = sorted({name for settings in values.values() for name in settings})
    differing = [name for name in names if len({settings.get(name) for settings in values.values()}) > 1]
    given = [name for name in names if name not in differing and any(name in each.given for each in launches.values())]
    defaults = [name for name in names if name not in differing and name not in given]
    columns = {run_name(index, runs[index].name): settings for index, settings in values.items()}
    common = {"Value": next(iter(values.values()))}
    return (
        (_flag_table("Flags that differ", differing, columns) if differing else "")
        + f"<details{'' if differing else ' open'}><summary>{len(given)} given</summary>"
        + f"{_flag_table('Flag', given, common)}</details>"
        + f"<details><summary>{len(defaults)} at their defaults</summary>"
        + f"{_flag_table('Flag', defaults, common)}</details>"
    )


def _flag_table(heading: str, names: Sequence[str], columns: Mapping[str, Mapping[str, str]]) -> str:
    rows = ((name, *(settings.get(name, "not set") for settings in columns.values())) for name in names)
    return _table([heading, *columns], ([f"<code>{escape(cell)}</code>" for cell in row] for row in rows))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """From HTML."""
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    return f'<div class="summary"><table><tr>{head}</tr>{body}</table></div>'
