"""Whether two single values are the same: words, times, numbers in a base, quantities and expressions."""

import re
from fractions import Fraction
from typing import Protocol

from slimecp.graders.math.numbers import Number, read_number
from slimecp.graders.math.spelling import compact, enclosed, split
from slimecp.graders.math.units import PERCENT, Quantity, read_quantity

# What a question asks to have worked out. An answer may use only the kinds that its label uses.
_OPERATIONS = [
    re.compile(pattern)
    for pattern in (
        r"\\sum",
        r"\\prod",
        r"\\[io]*nt(?![a-z])",
        r"\\lim",
        r"gcd",
        r"lcm",
        r"mod(?![a-z])",
        r"\\(?:max|min|sup|inf)(?![a-z])",
        r"!|binom|choose|\\Gamma",
        r"floor|ceil",
        r"\\det|[vV]matrix",
        r"\||vert",
        r"\\partial|\\frac\{d[a-z]?\}\{d[a-z]\}",
        r"\\(?:arc)?(?:sin|cos|tan|cot|sec|csc)",
        r"\\(?:log|ln|lg)(?![a-z])",
        r"\\operatorname",
    )
]
_POWER = r"(?:[\d.]+\^\{-?\d+\}|[\d.]+|\\sqrt(?:\[\d+\])?\{[\d.]+\})"
_ONE_NUMBER = re.compile(rf"[-+]?(?:{_POWER}(?:/{_POWER})?|\\frac\{{-?{_POWER}\}}\{{{_POWER}\}})")
_MIXED_NUMBER = re.compile(r"(?<![\d.])(\d+)(\\frac\{\d+\}\{\d+\})")
_IN_A_BASE = re.compile(r"\(?(-?[0-9][0-9A-Za-z.]*|[A-F][0-9A-F]+)\)?_\{\(?(\d+)\)?\}")
_LISTED_CHOICE = re.compile(r"\\text\{ ?\(([A-E])\) ?\} ?(.+)")
_EULER = re.compile(r"(?<![\d.a-zA-Z\\])e|e(?![-+]?\d)(?![a-zA-Z])(?<![a-zA-Z]e)")


class Algebra(Protocol):
    """Answers what only computer algebra can, about expressions in LaTeX."""

    def equal(self, answer: str, truth: str, slack: Fraction = ...) -> bool: ...

    def ratio_sign(self, answer: str, truth: str) -> int:
        """1 or -1 if one is a constant multiple of the other, else 0."""


def same_value(answer: str, truth: str, algebra: Algebra) -> bool:
    if compact(answer) == compact(truth):
        return True
    if choice := _LISTED_CHOICE.fullmatch(answer):
        return same_value(rf"\text{{{choice[1]}}}" if _words(truth) else choice[2], truth, algebra)
    if (verdict := _same_words(answer, truth)) is not None:
        return verdict
    given, expected = read_quantity(_unwrapped(answer)), read_quantity(_unwrapped(truth))
    if given.unit and expected.unit and not _same_unit(given.unit, expected.unit):
        return False
    if given.scale != expected.scale:
        return _same_scaled(given, expected)
    if _same_bare_value(given.value, expected.value, algebra):
        return True
    if (given.unit == PERCENT) == (expected.unit == PERCENT) or (given.unit and expected.unit):
        return False
    share, percentage = (expected, given) if given.unit == PERCENT else (given, expected)
    return _same_scaled(share._replace(scale=100), percentage)


def _same_unit(given: str, expected: str) -> bool:
    shorter, longer = sorted((given, expected), key=len)
    return given == expected or (shorter == "degree" and longer.startswith(shorter))


def _unwrapped(text: str) -> str:
    while (parts := enclosed(text)) and parts[0] + parts[2] in ("()", "{}"):
        text = parts[1]
    return text


def _words(text: str) -> str | None:
    plain = _unwrapped(re.sub(r"\\text\{([^{}]*)\}", r"\1", text).strip().removesuffix("."))
    return plain.replace(" ", "") if re.fullmatch(r"[^\W\d_]+(?:[ '][^\W\d_]+)*", plain) else None


def _same_words(answer: str, truth: str) -> bool | None:
    """None unless both are letters alone. Only two small letters commute: `BDAC` is an order, not a product."""
    given, expected = _words(answer), _words(truth)
    if given is None or expected is None:
        return None
    if r"\text" in answer + truth or len(expected) > 2 or expected.lower() == "no":
        return given.casefold() == expected.casefold()
    return given == expected or (expected.islower() and given == expected[::-1])


def _same_scaled(*quantities: Quantity) -> bool:
    numbers = [
        Number(number.value * each.scale, number.slack * each.scale)
        for each in quantities
        if (number := read_number(each.value))
    ]
    return len(numbers) == 2 and numbers[0].equals(numbers[1])


def _same_bare_value(answer: str, truth: str, algebra: Algebra) -> bool:
    if answer == truth:
        return True
    given_parts, expected_parts = split(answer, ":"), split(truth, ":")
    if len(given_parts) > 1 or len(expected_parts) > 1:  # a time, or a ratio, which must be in the same terms
        return len(given_parts) == len(expected_parts) and all(
            _same_bare_value(*pair, algebra) for pair in zip(given_parts, expected_parts, strict=True)
        )
    given_digits, expected_digits = _IN_A_BASE.fullmatch(answer), _IN_A_BASE.fullmatch(truth)
    if given_digits and expected_digits and not re.fullmatch(r"-?\d+[a-z]", expected_digits[1]):
        return (given_digits[1].upper(), given_digits[2]) == (expected_digits[1].upper(), expected_digits[2])
    given, expected = read_number(answer), read_number(truth)
    if given and expected:
        return given.equals(expected)
    if _is_unevaluated(answer, truth, expected):
        return False
    if _EULER.search(answer + " " + truth):  # then 2e-1 is not 0.2
        given, expected = (None if "e" in text else number for text, number in ((answer, given), (truth, expected)))
        answer, truth = (re.sub(r"(?<=\d)e(?=[-+]\d)", r"\\cdot e ", text) for text in (answer, truth))
    rounded = given or expected
    return algebra.equal(
        _expression(answer, given), _expression(truth, expected), rounded.slack if rounded else Fraction(0)
    )


def _is_unevaluated(answer: str, truth: str, expected: Number | None) -> bool:
    if restates(answer, truth):
        return True
    return bool(expected and not expected.slack and not _ONE_NUMBER.fullmatch(answer))


def restates(answer: str, truth: str) -> bool:
    return any(operation.search(answer) and not operation.search(truth) for operation in _OPERATIONS)


def _expression(text: str, number: Number | None) -> str:
    if number:
        return rf"\frac{{{number.value.numerator}}}{{{number.value.denominator}}}"
    return _MIXED_NUMBER.sub(r"(\1+\2)", text)
