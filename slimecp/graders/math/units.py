"""Parts a value from the unit or the counted noun after it. A bare letter is a variable, never a unit."""

import re
from typing import NamedTuple

from slimecp.graders.math.spelling import compact

PERCENT = "percent"

_NAMES = {
    alias: names.split()[0]
    for names in (  # noqa: SIM905
        "m meter metre,cm centimeter centimetre,mm millimeter millimetre,km kilometer kilometre,nm nanometer,"
        "in inch inches,ft foot feet,yd yard,mi mile,g gram gm,kg kilogram,mg milligram,lb pound,oz ounce,ton,"
        "L l liter litre,mL ml milliliter millilitre,gal gallon,s sec second,ms millisecond,min minute,h hr hour,"
        "day,week,month,yr year,mi/h mph,km/h kph kmh,degree deg,rad radian,percent pct,dollar usd,cent,euro,"
        "N newton,J joule,kJ kj,W watt,kW kw,V volt,A amp ampere,K kelvin,C celsius,F fahrenheit,Hz hz hertz,"
        "Pa pascal,eV,mol mole,ohm,am,pm,th st nd rd,unit,way,men,egg,cup,box,toy,car,dog,cat,pen,bag"
    ).split(",")
    for alias in names.split()
}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# These change or withdraw the number before them.
_QUALIFIERS = frozenset(
    "or and not no never nor isnt is but if maybe perhaps probably wrong incorrect false more less fewer than least "  # noqa: SIM905
    "most over under above below greater higher lower max maximum plus minus negative divided multiplied by to "
    "factorial root sqrt power mod modulo base pi theta alpha beta gamma lambda omega half halves third quarter "
    "fourth fifth sixth seventh eighth ninth tenth hundredth thousandth zero one two three four five six seven eight "
    "nine ten".split()
)
_TEXT = re.compile(r"\\text\{((?:[^{}]|\{-?\d\})*)\}")
_WORD = re.compile(r"[a-zA-Z]+(?:\^\{-?\d\})?|/")
_UNIT_START = re.compile(r"\\text\{|\^\\circ|\\%|(?<![\\a-zA-Z])(?<=[\d} ])[a-zA-Z](?:[a-zA-Z]|\.m)")
_ONLY_WORDS = re.compile(r"(?:[a-zA-Z /]|\^\{-?\d\})+")
_CURRENCY = re.compile(r"(-?) ?(\\\$|\N{EURO SIGN}|\N{POUND SIGN}) ?")
_CURRENCIES = {r"\$": "dollar", "\N{EURO SIGN}": "euro", "\N{POUND SIGN}": "lb"}


class Quantity(NamedTuple):
    value: str
    unit: str = ""
    scale: int = 1  # of `2 million`


def read_quantity(text: str) -> Quantity:
    unit = ""
    if currency := _CURRENCY.match(text):
        text, unit = currency[1] + text[currency.end() :], _CURRENCIES[currency[2]]
    text = re.sub(r"\\text\{ ?(-?\d[\d.:/]*)([^{}]*)\}", r"\1\\text{\2}", text)
    for start in _UNIT_START.finditer(text):
        value, rest = text[: start.start()].strip(), text[start.start() :]
        if value and not value.endswith(("+", "-", "/", "^", "_", r"\cdot")) and (words := _unit_words(value, rest)):
            scale = _SCALES.get(words[0], 1)
            return Quantity(compact(value), _unit_name(words[scale > 1 :]) or unit, scale)
    return Quantity(compact(text), unit)


def _unit_words(value: str, rest: str) -> list[str] | None:
    bare = _TEXT.sub(" ", rest)
    spelt = _TEXT.sub(r" \1 ", rest).replace(r"^\circ", " degree ").replace(r"\%", " percent ").replace(r"\cdot", " ")
    spelt = re.sub(r" \^", "^", re.sub(r"[.']|(?<=[a-z])-(?=[a-z])", "", spelt))
    if not _ONLY_WORDS.fullmatch(spelt):
        return None
    words = _WORD.findall(spelt)
    stems = [word.partition("^")[0] for word in words if word != "/"]
    if not stems or stems[0] in ("squared", "cubed") or any(_singular(stem) in _QUALIFIERS for stem in stems):
        return None
    if any(len(stem) == 1 and stem not in _NAMES for stem in stems):
        return None
    # Outside \text, letters may as well be a product of variables.
    if re.match(r"[a-zA-Z]", bare) and not (
        _reads_as_word(stems[0]) and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", value)
    ):
        return None
    if re.match(r"\^\\circ|\\%", bare) and re.search(r"\\(?:sin|cos|tan|sec|csc|cot)|\\%", value):
        return None
    return words


def _reads_as_word(letters: str) -> bool:
    word = _singular(letters)
    if word in _NAMES or word in _POWERS:
        return len(word) > 1 or len(letters) > 2
    return (
        len(letters) > 3
        and letters.islower()
        and bool(re.search("[aeiou]", letters))
        and letters != "".join(sorted(letters))
    )


def _unit_name(words: list[str]) -> str:
    names: list[str] = []
    power = ""
    for word in words:
        stem, caret, exponent = word.partition("^")
        if stem in _POWERS:
            power = f"^{{{_POWERS[stem]}}}"
        elif stem in ("squared", "cubed") and names:
            names[-1] += "^{2}" if stem == "squared" else "^{3}"
        else:
            stem = "/" if stem == "per" else _singular(stem)
            names.append(_NAMES.get(stem, stem) + (caret + exponent or power))
            power = ""
    return "".join(names)


def _singular(word: str) -> str:
    if word in _NAMES or len(word) == 1:
        return word
    word = word.lower()
    return word if word in _NAMES or word in _QUALIFIERS or len(word) < 3 else word.removesuffix("s")
