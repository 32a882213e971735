"""Reads a number as it is written, exactly, and says how far a rounded decimal may be from what it stands for."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

_ROUNDED_FROM_DIGITS = 6  # a shorter decimal means just what it says: 0.33 is not a third
_DIGITS_OF_A_DOUBLE = 15  # any more were printed from a float, and the last ones are noise

_DECIMAL = re.compile(r"(\d+(?:\.\d*)?)(?:[eE]([-+]?\d{1,4})|\\cdot10\^\{([-+]?\d{1,4})\})?")
_REPEATING = re.compile(r"(\d+)\.(\d*)\\(?:overline|bar|dot)\{(\d+)\}")
_FRACTION = re.compile(r"(?:(\d+) ?(?=\\frac)|(\d+) )?(?:\\frac\{(-?\d+)\}\{(-?\d+)\}|(\d+)/(-?\d+))")


class Number(NamedTuple):
    value: Fraction
    slack: Fraction = Fraction(0)  # half a unit in the last place of a rounded decimal
    is_whole: bool = False  # written as an integer, which no rounded decimal stands for

    def equals(self, other: "Number") -> bool:
        slack = 0 if self.is_whole or other.is_whole else max(self.slack, other.slack)
        return abs(self.value - other.value) <= slack


def read_number(text: str) -> Number | None:
    """An integer, a decimal, scientific notation, a repeating decimal, a fraction or a mixed number."""
    number = _unsigned(text[1:] if text.startswith(("+", "-")) else text)
    return number._replace(value=-number.value) if number and text.startswith("-") else number


def _unsigned(text: str) -> Number | None:
    if match := _DECIMAL.fullmatch(text):
        decimal = Decimal(f"{match[1]}e{match[2] or match[3] or 0}")
        return Number(Fraction(decimal), _slack(decimal) if "." in text else Fraction(0), text.isdigit())
    if match := _REPEATING.fullmatch(text):
        whole, fixed, period = match.groups()
        return Number((int(whole + fixed) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed))
    if match := _FRACTION.fullmatch(text):
        whole, top, bottom = (match[group] or match[group + step] for group, step in ((1, 1), (3, 2), (4, 2)))
        if int(bottom) and (whole is None or 0 < int(top) < int(bottom)):
            return Number(int(whole or 0) + Fraction(int(top), int(bottom)))
    return None


def _slack(decimal: Decimal) -> Fraction:
    digits = len(decimal.as_tuple().digits)
    if digits < _ROUNDED_FROM_DIGITS or (decimal == decimal.to_integral() and decimal.adjusted() + 1 < digits):
        return Fraction(0)
    last_place = decimal.adjusted() + 1 - digits
    half_unit = Fraction(10) ** last_place / 2
    return max(half_unit, Fraction(decimal) / 2**52) if digits > _DIGITS_OF_A_DOUBLE else half_unit
