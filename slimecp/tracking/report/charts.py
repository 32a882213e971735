"""Draws curves and bars as inline SVG and HTML. A run keeps its colour, the class `run<n>`, in every chart."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from statistics import fmean

from slimecp.tracking.report.runs import Curve, Point
from slimecp.tracking.report.scales import Scale, short, step_scale, value_scale

_WIDTH, _HEIGHT = 340, 205
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 324, 8, 168
_MOST_POINTS = 150  # beyond this, a curve is drawn as the mean and the range of neighbouring points
_MOST_DOTS = 50
_MOST_MARKS = 50
COLOURS = 8
_AXIS_LABELS = {"rollout/step": "rollout", "train/step": "optimizer step", "eval/step": "rollouts done"}

type _Placer = Callable[[float, float], str]


def run_class(run: int) -> str:
    return f"run{run % COLOURS}"


def run_name(run: int, name: str) -> str:
    return f'<span class="name {run_class(run)}">{escape(name)}</span>'


def line_chart(
    title: str, metric: str, curves: Mapping[int, Curve], may_be_logarithmic: bool = False, labels: Sequence[str] = ()
) -> str:
    """`curves` is keyed by the position of the run, or of their names in `labels`."""
    steps = [step for curve in curves.values() for step, _ in curve.points]
    values = [value for curve in curves.values() for value in curve.values] or [0.0]
    across, up = step_scale(min(steps), max(steps)), value_scale(min(values), max(values), may_be_logarithmic)
    axes = _axes(across, up, _AXIS_LABELS[next(iter(curves.values())).axis])
    drawings = legend = ""
    for run, curve in curves.items():
        drawings += f'<g class="{run_class(run)}">{_marks(curve.marks, across)}{_curve(curve.points, across, up)}</g>'
        legend += (
            f'<li class="{run_class(run)}">{f"{escape(labels[run])}: " if labels else ""}{_statistics(curve)}</li>'
        )
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{axes}{drawings}</svg>'
    return _figure(title, metric + (", log scale" if up.logarithmic else ""), f'{svg}<ul class="legend">{legend}</ul>')


def stacked_chart(title: str, subtitle: str, columns: Mapping[float, Mapping[str, float]]) -> str:
    """A column for each rollout, or for the mean of neighbouring ones. All have the same parts."""
    parts = list(next(iter(columns.values())))
    merged = [
        (steps[0], steps[-1], [fmean(columns[step][part] for step in steps) for part in parts])
        for steps in itertools.batched(columns, -(-len(columns) // _MOST_POINTS))
    ]
    across = step_scale(min(columns) - 0.5, max(columns) + 0.5)
    up = value_scale(0, max(sum(values) for _, _, values in merged), False)
    totals = [sum(column[part] for column in columns.values()) for part in parts]
    drawings = legend = ""
    for index in (index for index, total in enumerate(totals) if total):
        outlines = "".join(
            f"M{_x(across, first - 0.5)} {_y(up, sum(values[:index]))}V{_y(up, sum(values[: index + 1]))}"
            f"H{_x(across, last + 0.5)}V{_y(up, sum(values[:index]))}Z"
            for first, last, values in merged
            if values[index]
        )
        drawings += f'<path class="part {run_class(index)}" d="{outlines}"/>'
        legend += f'<li class="{run_class(index)}">{parts[index]} <b>{totals[index] / sum(totals):.0%}</b></li>'
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
    svg += f"{_axes(across, up, 'rollout')}{drawings}</svg>"
    return _figure(title, subtitle, f'{svg}<ul class="legend parts">{legend}</ul>')


def bar_chart(title: str, subtitle: str, rows: Mapping[str, Mapping[int, float]]) -> str:
    """Each row has one bar per run. The largest row comes first."""
    longest = max(max(bars.values()) for bars in rows.values())

    def bar(run: int, value: float) -> str:
        width = 78 * max(value, 0) / longest if longest > 0 else 0
        return f'<div class="bar {run_class(run)}"><i style="width:{width:.1f}%"></i>{short(value)}</div>'

    lines = "".join(
        f"<tr><th>{escape(label)}</th><td>{''.join(itertools.starmap(bar, bars.items()))}</td></tr>"
        for label, bars in sorted(rows.items(), key=lambda row: -max(row[1].values()))
    )
    return _figure(title, subtitle, f'<table class="bars">{lines}</table>')


def _figure(title: str, subtitle: str, body: str) -> str:
    below = "" if subtitle == title else f"<small>{escape(subtitle)}</small>"
    return f"<figure><figcaption>{escape(title)}{below}</figcaption>{body}</figure>"


def _x(scale: Scale, step: float) -> str:
    return f"{_LEFT + (_RIGHT - _LEFT) * scale.fraction(step):.1f}"


def _y(scale: Scale, value: float) -> str:
    return f"{_BOTTOM - (_BOTTOM - _TOP) * scale.fraction(value):.1f}"


def _axes(across: Scale, up: Scale, label: str) -> str:
    parts = [f'<text class="x" x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 5}">{label}</text>']
    for tick in up.ticks:
        y = _y(up, tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 6}" y="{y}">{short(tick, 6)}</text>')
    parts += [f'<text class="x" x="{_x(across, t)}" y="{_BOTTOM + 16}">{t:,.0f}</text>' for t in across.ticks]
    return "".join(parts)


def _marks(marks: Sequence[tuple[float, str]], across: Scale) -> str:
    places: dict[str, list[str]] = {}
    for step, text in marks[-_MOST_MARKS:]:
        if across.low <= step <= across.high:
            places.setdefault(_x(across, step), []).append(text)
    return "".join(
        f'<path class="mark" d="M{x} {_BOTTOM}V{_TOP}l-4 -7h8l-4 7Z"><title>{escape("\n".join(texts))}</title></path>'
        for x, texts in places.items()
    )


def _curve(points: Sequence[Point], across: Scale, up: Scale) -> str:
    def place(step: float, value: float) -> str:
        return f"{_x(across, step)},{_y(up, value)}"

    finite = [(step, value) for step, value in points if value is not None]
    parts = list(_summarised(finite, place) if len(finite) > _MOST_POINTS else _lines(points, place))
    if len(finite) <= _MOST_DOTS:
        parts += [
            f'<circle cx="{_x(across, step)}" cy="{_y(up, value)}" r="2.5">'
            f"<title>{step:,.0f}: {short(value, 5)}</title></circle>"
            for step, value in finite
        ]
    if marks := dict.fromkeys(_x(across, step) for step, value in points if value is None):
        parts.append(f'<path class="missing" d="{"".join(f"M{x} {_TOP}V{_BOTTOM}" for x in marks)}"/>')
    return "".join(parts)


def _lines(points: Sequence[Point], place: _Placer) -> Iterator[str]:
    """A value that was not finite breaks the line."""
    for _, stretch in itertools.groupby(points, key=lambda point: point[1] is None):
        if corners := [place(step, value) for step, value in stretch if value is not None]:
            yield f'<polyline points="{" ".join(corners)}"/>'


def _summarised(points: Sequence[tuple[float, float]], place: _Placer) -> Iterator[str]:
    """The band keeps every spike visible, however long the run."""
    groups = [
        (fmean(step for step, _ in group), [value for _, value in group])
        for group in itertools.batched(points, -(-len(points) // _MOST_POINTS))
    ]
    band = [place(step, max(values)) for step, values in groups]
    band += [place(step, min(values)) for step, values in reversed(groups)]
    yield f'<polygon points="{" ".join(band)}"/>'
    yield from _lines([(step, fmean(values)) for step, values in groups], place)


def _statistics(curve: Curve) -> str:
    values = curve.values
    parts = [f"last <b>{short(values[-1])}</b>"] if values else []
    if values and (low := short(min(values))) != (high := short(max(values))):
        parts.append(f"{low} to {high}")
    if missing := len(curve.points) - len(values):
        parts.append(f"<em>{missing:,} not finite</em>")
    return " · ".join(parts)
