"""The worker process of checker.py: one question about two expressions per line, until the input closes."""

import functools
import json
import re
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from sympy.core.function import AppliedUndef

_MEMORY_LIMIT_BYTES = 4 * 2**30
_SIGNS = ((1, 1), (1, 1), (-1, -1), (1, -1))  # of alternate variables, at each point where expressions are compared


class _Parser(_Latex2Sympy):
    """The library's parser without its guesses: it rounds decimals, drops subscripts of numbers and reads 2(3) as 5."""

    def parse_number(self, text: str) -> Any:
        return sympy.Rational(text)

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        return sympy.Mul(*map(self.convert_postfix, arr[i:]), evaluate=False)

    def convert_atom(self, atom: Any) -> Any:
        if atom.number_subexpr() and atom.number_subexpr().subexpr():
            raise ValueError("a number in another base")
        if atom.DIFFERENTIAL():
            return sympy.Mul(*map(_letter, atom.getText().replace(" ", "")))
        return super().convert_atom(atom)


def _letter(name: str) -> Any:
    return {"e": sympy.E, "i": sympy.I}.get(name) or sympy.Symbol(name)


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    if re.search(r"\d \d|\d\.\d*\.|[,;](?![^(]*\))|\\\$", text):
        raise ValueError("not one expression")
    text = re.sub(r"([a-zA-Z])('+)", lambda primed: f"{primed[1]}_{{{'p' * len(primed[2])}}}", text)
    text = re.sub(r"(?<![\\a-zA-Z])([a-eh-zA-Z]+)(?=\()", r"\1\\cdot", text)  # x(x+1) is no call
    text = re.sub(r"(?<![\\a-zA-Z])I(?![a-zA-Z_])", "I_{I}", text)  # a current, not the root of -1
    parsed = _Parser(convert_degrees=True, config=ConversionConfig(lowercase_symbols=False)).parse(text)
    if not isinstance(parsed, sympy.Expr):
        raise ValueError("not one expression")
    names = {call: sympy.Symbol(str(call)) for call in parsed.atoms(AppliedUndef)}
    return parsed.xreplace(names | {symbol: _letter(symbol.name) for symbol in parsed.free_symbols})


def _at_points(*expressions: Any) -> Iterator[list[Any]]:
    """Exact values at rational points. One with negative values counts only where roots and logarithms stay real."""
    symbols = sorted(set().union(*(each.free_symbols for each in expressions)), key=str)
    roots = [part for each in expressions for part in each.atoms(sympy.Pow, sympy.log) if part.free_symbols]
    for number, signs in enumerate(_SIGNS if symbols else _SIGNS[:1]):
        point = {
            symbol: signs[place % 2] * sympy.Rational(sympy.prime(12 + 5 * place + 17 * number), 29 if number else 89)
            for place, symbol in enumerate(symbols)
        }
        if -1 not in signs or all(root.xreplace(point).evalf().is_real for root in roots):
            yield [each.xreplace(point).doit() for each in expressions]


def _is_zero(value: Any) -> bool:
    """What is left of a true zero shrinks as precision grows. Any real difference, however small, stays."""
    if value.is_Rational:
        return bool(value == 0)
    coarse, fine = (abs(value.evalf(digits, maxn=20 * digits)) for digits in (30, 60))
    return bool(fine == 0 or (fine.is_finite and fine < coarse / 10**20))


def equal(answer: str, truth: str, slack: str) -> bool:
    given, expected = _parse(answer), _parse(truth)
    if not given.free_symbols <= expected.free_symbols:
        return False
    for left, right in _at_points(given.doit(), expected.doit()):
        if left.has(sympy.nan, sympy.zoo) or not (left == right or _is_within(left - right, sympy.Rational(slack))):
            return False
    return True


def _is_within(difference: Any, slack: Any) -> bool:
    return bool(abs(difference.evalf(30)) <= slack) if slack else _is_zero(difference)


def ratio_sign(answer: str, truth: str) -> int:
    first, *others = (left / right for left, right in _at_points(_parse(answer).doit(), _parse(truth).doit()))
    is_constant = others and all(_is_zero(ratio - first) for ratio in others)
    return int(sympy.sign(first.evalf())) if is_constant else 0


def main() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr
    equal(r"\frac{x}{2}", "0.5x", "0")  # the first call builds the parser, which must not count against an answer
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the kernel ends the process, wherever it is
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        seconds, question, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            verdict = equal(*arguments) if question == "equal" else ratio_sign(*arguments)
        except Exception:  # the parser raises plain Exception at text that is no mathematics
            verdict = 0
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(int(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    main()
