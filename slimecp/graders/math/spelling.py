"""Gives the many ways to type one piece of LaTeX a single spelling. Nothing that carries meaning is removed."""

import re
import unicodedata
from collections.abc import Iterator

_SIGNS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\cdot ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{DIVISION SIGN}": "/",
        "\N{DEGREE SIGN}": r"^\circ ",
        "\N{GREEK SMALL LETTER PI}": r"\pi ",
        "\N{INFINITY}": r"\infty ",
        "\N{LESS-THAN OR EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
        "\N{NOT EQUAL TO}": r"\ne ",
        "\N{ALMOST EQUAL TO}": r"\approx ",
        "\N{PLUS-MINUS SIGN}": r"\pm ",
        "\N{SQUARE ROOT}": "sqrt",
        "\N{UNION}": r"\cup ",
        "\N{ELEMENT OF}": r"\in ",
        "\N{EMPTY SET}": r"\{\}",
    }
)
_SUPERSCRIPTS = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+")
_SUBSCRIPTS = re.compile("[\u2080-\u2089]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_END = r"(?![a-zA-Z])"
_ARGUMENT = rf"\s*(?:([0-9a-zA-Z]|\\(?!frac|sqrt)[a-zA-Z]+{_END})|\{{([^{{}}]*)\}})"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\\\", r"\\cr "),  # first, so that a row's end is never read as the start of a command
        (r"(?<!\\)\$|\\[][()]", " "),
        (rf"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|limits|rm|bf){_END}", ""),
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,\s*)(?=\d{3}(?!\d))", ""),
        (rf"\\[,;:! ]|~|\\q?quad{_END}", " "),
        (r"\s+", " "),
        (r"\{,\}", ","),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (rf"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mbox|mathrm){_END} ?", r"\\text"),
        (r"\\text\{ ?\}|\^\{\\text\{(?:st|nd|rd|th)\}\}", " "),
        (r"\\text\{([ei])\}", r" \1"),
        (r"\\text\{([^a-zA-Z{}]*)\}", r"\1"),
        (rf"\\times{_END}|\*(?!\*)(?<!\*\*)", r"\\cdot "),
        (r"\*\*", "^"),
        (rf"\\div{_END}", "/"),
        (rf"\\([lg]e)q(?:slant)?{_END}", r"\\\1"),
        (rf"\\neq{_END}", r"\\ne"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (rf"\\lt{_END}", "<"),
        (rf"\\gt{_END}", ">"),
        (rf"\\(?:emptyset|varnothing){_END}", r"\\{\\}"),
        (rf"\\langle{_END}", "("),
        (rf"\\rangle{_END}", ")"),
        (r"\\mathbb ?(?:\{R\}|R)", r"(-\\infty,\\infty)"),
        (rf"\^ ?\{{ ?\\circ ?\}}|\^ ?\\circ{_END}|\\degree{_END}", r"^\\circ "),
        (r"(?<!\\)%", r"\\%"),
        (r"(?<![\\a-zA-Z])(pi|sqrt|sin|cos|tan|ln|log)(?![a-zA-Z])", r"\\\1"),
        (r"(?<![\\a-zA-Z])inf(?:inity)?(?![a-zA-Z])", r"\\infty"),
        (r"(\\sqrt|\^) ?\(([^()]*)\)", r"\1{\2}"),
        (r"(\\sqrt|\^) ?(-?\d+|[a-zA-Z])", r"\1{\2}"),
        (r"_ ?(\d+|[a-zA-Z])", r"_{\1}"),
        (rf"\\frac{_END}{_ARGUMENT}{_ARGUMENT}", r"\\frac{\1\2}{\3\4}"),
        (r"\\frac ?(\d) ?(?=[{\\])", r"\\frac{\1}"),
        (r"(?<![\d.])\.(?=\d)", "0."),
    )
]
_STYLE = re.compile(r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|mathit|underline) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d )\d{1,3}(?: \d{3})+(?![\d/])")
_MEANINGFUL_SPACE = re.compile(r"(\\[a-zA-Z]+ (?=[a-zA-Z])|(?<=\d) (?=\d))| ")
_BRACKET = re.compile(r"\\begin|\\end|[][(){}]")


def respell(text: str) -> str:
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", _SUBSCRIPTS.sub(r"_{\g<0>}", text))
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).replace("\N{FRACTION SLASH}", "/").translate(_SIGNS)
    text = _STYLE.sub(r" \1", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _SPACED_THOUSANDS.sub(lambda number: number[0].replace(" ", ""), re.sub(" +", " ", text)).strip()
    return text[:-1].rstrip() if text.endswith(".") and not text.endswith("..") else text


def compact(text: str) -> str:
    """Without spaces, but for those that end a command or part two numbers: `1 1/2` is not `11/2`."""
    return _MEANINGFUL_SPACE.sub(lambda space: space[1] or "", text)


def split(text: str, separator: str) -> list[str]:
    """As `re.split` does, but only outside brackets and environments."""
    pieces, start = [], 0
    for match in _outside_brackets(text, separator):
        pieces += [text[start : match.start()].strip(), *match.groups()]
        start = match.end()
    return [*pieces, text[start:].strip()]


def enclosed(text: str) -> tuple[str, str, str] | None:
    """The opening bracket, the content and the closing bracket, if one pair holds all of the text."""
    match = re.fullmatch(r"(\\\{|[(\[{])(.*?)(\\\}|[)\]}])", text)
    if match is None:
        return None
    depth = 0
    for bracket in _BRACKET.findall(match[2]):
        depth += _depth_change(bracket)
        if depth < 0:
            return None
    return match[1], match[2].strip(), match[3]


def _outside_brackets(text: str, pattern: str) -> Iterator[re.Match[str]]:
    depth = position = 0
    for match in re.finditer(pattern, text):
        depth += sum(map(_depth_change, _BRACKET.findall(text, position, match.start())))
        position = match.start()
        if depth == 0:
            yield match


def _depth_change(bracket: str) -> int:
    return 1 if bracket in (r"\begin", "(", "[", "{") else -1
