"""Axes with round ticks, and numbers short enough to label them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_TICKS = 4


def short(value: float, digits: int = 3) -> str:
    if 10**digits <= abs(value) + 0.5 < 1e9:
        return f"{value:,.0f}"
    return f"{value + 0.0:,.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: Sequence[float]
    logarithmic: bool = False

    def fraction(self, value: float) -> float:
        warp = math.log10 if self.logarithmic else float
        return (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low))


def step_scale(low: float, high: float) -> Scale:
    high = max(high, low + 1)
    spacing = max(1, _round_spacing(high - low))
    ticks = range(math.ceil(low / spacing), math.floor(high / spacing) + 1)
    return Scale(low, high, [tick * spacing for tick in ticks])


def value_scale(low: float, high: float, may_be_logarithmic: bool) -> Scale:
    if may_be_logarithmic and low > 1e-30 and high > 100 * low:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / (_TICKS + 1)))
        return Scale(10.0**first, 10.0**last, [10.0**power for power in powers], logarithmic=True)
    if high - low <= max(1e-4 * abs(high), 1e-30):  # constant, as far as labels can tell
        low, high = (min(0, 2 * low), max(0, 2 * high)) if abs(high) > 1e-30 else (0, 1)
    spacing = _round_spacing(high - low)
    ticks = [tick * spacing for tick in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]
    return Scale(ticks[0], ticks[-1], ticks)


def _round_spacing(extent: float) -> float:
    rough = extent / (_TICKS + 1)
    power = 10.0 ** math.floor(math.log10(rough))
    return next((power * factor for factor in (1, 2, 5) if power * factor >= rough), power * 10)
