"""The distributions from which an untrained model's weights are drawn."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Normal:
    deviation: float


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float

    @classmethod
    def xavier(cls, shape: tuple[int, ...], gain: float = 1.0) -> "Uniform":
        bound = gain * math.sqrt(6 / sum(shape))
        return cls(-bound, bound)


type Initial = Constant | Normal | Uniform
