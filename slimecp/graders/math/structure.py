"""Whether two answers are the same, part by part: lists, sets, tuples, intervals, matrices and relations."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from slimecp.graders.math.numbers import read_number
from slimecp.graders.math.spelling import compact, enclosed, respell, split
from slimecp.graders.math.units import read_quantity
from slimecp.graders.math.values import Algebra, restates, same_value

_END = r"(?![a-zA-Z])"
_OR, _AND = (rf",? ?(?:\\text\{{ ?{word} ?\}}|(?<![\\a-zA-Z]){word}{_END})" for word in ("or", "and"))
_COMMA = rf"{_OR}|{_AND}|[,;]"
_RELATION = rf"(=|<|>|\\(?:le|ge|ne|in|approx){_END})"
_MIRRORED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le", "=": "=", r"\ne": r"\ne"}
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:\{[clr]+\})?((?:(?!\\begin).)*)\\end\{\1\} ?[)\]]?")
_VARIABLE = re.compile(r"(?![ei]$|\\pi$|\\infty$)(?:[a-zA-Z]|\\[a-zA-Z]+)(?:_\{[^{}]*\})?")
_SUBSCRIPT_OR_ARGUMENT = re.compile(r"_\{[^{}]*\}|(?<=[a-zA-Z'])(?:\^\{-1\})?\([^()]*\)|\\text\{[a-zA-Z ]*\}")
_DENIAL = re.compile(r"\b(?:not|no|never|wrong)\b")


class _Collection(NamedTuple):
    kind: str  # its brackets, `list` without any, `union` or `matrix`
    items: list[str]


def same_answer(answer: str, truth: str, algebra: Algebra) -> bool:
    texts = [respell(answer), respell(truth)]
    if compact(texts[0]) == compact(texts[1]):
        return True
    joined = [_THOUSANDS.sub(lambda number: number[0].replace(",", ""), text) for text in texts]
    if not any("," in text or r"\pm" in text or enclosed(text) for text in joined):  # else 1,100 may be two numbers
        texts = joined
    return _Comparison(algebra).same(*texts)


class _Comparison:
    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra

    def same(self, answer: str, truth: str) -> bool:
        if not answer or not truth or compact(answer) == compact(truth):
            return compact(answer) == compact(truth)
        answer, truth = _as_intervals(answer) or answer, _as_intervals(truth) or truth
        given, expected = _collection(answer), _collection(truth)
        if given and expected:
            return self._same_collection(given, expected)
        given_sides, expected_sides = (
            [text] if found else split(text, _RELATION) for text, found in ((answer, given), (truth, expected))
        )
        if len(given_sides) > 1 or len(expected_sides) > 1:
            return self._same_relation(given_sides, expected_sides)
        if given or expected:
            alone = [_only_item(found) if found else text for text, found in ((answer, given), (truth, expected))]
            return all(alone) and self.same(*alone)
        return same_value(answer, truth, self._algebra)

    def _same_collection(self, given: _Collection, expected: _Collection) -> bool:
        kinds = {given.kind, expected.kind}
        if len(given.items) != len(expected.items):
            return False
        if kinds <= {"list", "set"} or kinds == {"union"}:
            if kinds == {"list"} and _order_matters(given.items, expected.items):
                return all(map(self.same, given.items, expected.items))
            return _paired_off(given.items, expected.items, self.same)
        comparable = len(kinds) == 1 or kinds in ({"list", "()"}, {"list", "[]"}, {"vector", "()"})
        return comparable and all(map(self.same, given.items, expected.items))

    def _same_relation(self, given: list[str], expected: list[str]) -> bool:
        """Each holds its sides with the signs between them."""
        given_names, given_values = _assignment(given)
        names, values = _assignment(expected)
        if given_values and values:
            if given_names and names and not set(given_names) & set(names):
                return self._same_sides(given, expected)
            if self._is_true_chain(given, given_values) and any(
                self.same(given_value, value) for given_value in given_values for value in values
            ):
                return len(expected) == 1 or bool(names) or self._same_sides(given, expected)
        return self._same_sides(given, expected)

    def _is_true_chain(self, sides: list[str], values: list[str]) -> bool:
        """Whether `6 \\cdot 7 = 42` holds, or `\\sqrt{2} \\approx 1.41` does to one part in a hundred."""
        first, *others = (read_quantity(value).value for value in values)
        for other in others:
            number = read_number(other) if r"\approx" in sides else None
            if not self._algebra.equal(other, first, abs(number.value) / 100 if number else Fraction(0)):
                return False
        return True

    def _same_sides(self, given: list[str], expected: list[str]) -> bool:
        if len(given) != len(expected) or not all(given):
            return False
        mirrored = [_MIRRORED.get(each, "") if place % 2 else each for place, each in enumerate(reversed(given))]
        for sides in (given, mirrored):
            if sides[1::2] == expected[1::2] and all(map(self.same, sides[::2], expected[::2])):
                return True
        # With one unknown, anything but the solved form is the question again.
        unknowns = set(re.findall(r"(?<![\\a-zA-Z])[a-df-hj-zA-Z]+", " ".join(expected[::2])))
        is_solved = len(unknowns) < 2 and any(_VARIABLE.fullmatch(side) for side in expected[::2])
        if len(expected) != 3 or is_solved or restates("".join(given), "".join(expected)):
            return False
        sign = self._algebra.ratio_sign(*(compact(f"{left}-({right})") for left, _, right in (given, expected)))
        return (
            sign != 0 and expected[1] == (given[1] if sign > 0 else _MIRRORED.get(given[1])) and given[1] in _MIRRORED
        )


def _assignment(sides: list[str]) -> tuple[list[str], list[str]]:
    """The names and the values of `x = y = 1 + 2 = 3`. No values if the relation is of another kind."""
    if not set(sides[1::2]) <= {"=", r"\approx", r"\in"}:
        return [], []
    terms = sides[::2]
    count = next((place for place, term in enumerate(terms[:-1]) if term and not _is_name(term)), len(terms) - 1)
    return [compact(name) for name in terms[:count] if name], terms[count:]


def _is_name(text: str) -> bool:
    """`x`, `a_1`, `f(2)`, `(x, y)`, `m + n` or `\\text{area}`, but not `2x`: its value is not that of x."""
    rest = _SUBSCRIPT_OR_ARGUMENT.sub("x", text)
    return bool(re.search("[a-zA-Z]", rest)) and not (re.search(r"\d|^-|\\pi|\\sqrt", rest) or _DENIAL.search(text))


def _as_intervals(text: str) -> str | None:
    """`x < 1 or 2 \\le x < 3` as `x \\in (-\\infty,1) \\cup [2,3)`."""
    names, intervals = set(), []
    for part in split(text, _OR):
        sides = split(part, _RELATION)
        if len(sides) not in (3, 5) or len(split(part, _COMMA)) > 1:
            return None
        if set(sides[1::2]) <= {">", r"\ge"}:
            sides = [_MIRRORED.get(each, each) for each in reversed(sides)]
        if not set(sides[1::2]) <= {"<", r"\le"}:
            return None
        if len(sides) == 3:
            variable_first, variable_last = (bool(_VARIABLE.fullmatch(side)) for side in sides[::2])
            if re.search(r"(?<![\\a-zA-Z])[a-df-zA-Z]", sides[2] if variable_first else sides[0]):
                return None
            sides = [*sides, "<", r"\infty"] if variable_last else [r"-\infty", "<", *sides]
        low, low_sign, name, high_sign, high = sides
        if not _VARIABLE.fullmatch(name):
            return None
        names.add(name)
        intervals.append(f"{'(' if low_sign == '<' else '['}{low},{high}{')' if high_sign == '<' else ']'}")
    return rf"{names.pop()} \in " + r" \cup ".join(intervals) if len(names) == 1 else None


def _collection(text: str) -> _Collection | None:
    if len(items := split(text, _COMMA)) > 1:
        return _Collection("list", _with_signs_expanded(items))
    if len(split(text, _RELATION)) > 1:
        signs = _with_signs_expanded([text])
        return _Collection("list", signs) if len(signs) > 1 and text.count("=") == 1 else None
    if len(items := split(text, rf"\\cup{_END}")) > 1:
        return _Collection("union", items)
    if matrix := _MATRIX.fullmatch(text):
        rows = [split(row, "&") for row in split(matrix[2], rf"\\cr{_END}") if row]
        is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
        kind = "vector" if is_vector else f"matrix {[len(row) for row in rows]}"
        return _Collection(kind, [cell for row in rows for cell in row])
    if parts := enclosed(text):
        opening, content, closing = parts
        items = split(content, "[,;]") if content else []
        if opening == r"\{":
            return _Collection("set", _with_signs_expanded(items))
        if len(items) > 1:
            return _Collection("set" if opening == "{" else opening + closing, items)
    signs = _with_signs_expanded([text])
    return _Collection("list", signs) if len(signs) > 1 else None


def _with_signs_expanded(items: list[str]) -> list[str]:
    return [
        re.sub(rf"\\pm{_END} ?", sign, item)
        for item in items
        for sign in ("+-" if len(re.findall(rf"\\[pm][mp]{_END}", item)) == 1 and r"\pm" in item else [r"\\pm "])
    ]


def _only_item(collection: _Collection) -> str:
    return collection.items[0] if collection.kind == "set" and len(collection.items) == 1 else ""


def _order_matters(given: Sequence[str], expected: Sequence[str]) -> bool:
    """Solutions come in any order. Letters may be a ranking, and `1, 2` for `x = 1, y = 2` goes by position."""
    if all(re.fullmatch(r"[A-Z]|\\text\{[^{}]*\}|[a-zA-Z]{3,}", item) for item in expected):
        return True
    named = [{compact(item.partition("=")[0]) for item in items if "=" in item} for items in (given, expected)]
    distinct = max(len({re.sub(r"_\{\d\}", "", name) for name in names}) for names in named)
    return distinct > 1 and not all(named)


def _paired_off(given: Sequence[str], expected: Sequence[str], same: Callable[[str, str], bool]) -> bool:
    unpaired = list(expected)
    for item in given:
        match = item if item in unpaired else next((each for each in unpaired if same(item, each)), None)
        if match is None:
            return False
        unpaired.remove(match)
    return True
