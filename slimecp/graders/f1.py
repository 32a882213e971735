"""Word-overlap F1, as in SQuAD and HotpotQA."""

import string
import unicodedata
from collections import Counter
from typing import Any

from slimecp.graders.labels import accepted_answers
from slimecp.graders.stop_tokens import without_end_marks

_ARTICLES = ("a", "an", "the")
_VERDICTS = ("yes", "no", "noanswer")


def f1_score(response: str, label: Any) -> float:
    return f1_precision_recall(response, label)[0]


def f1_precision_recall(prediction: str | None, ground_truth: Any) -> tuple[float, float, float]:
    """Against the accepted answer that scores best."""
    predicted = normalize_answer(without_end_marks(prediction or ""))
    scores = (_overlap(predicted, normalize_answer(each)) for each in accepted_answers(ground_truth))
    return max(scores, default=(0.0, 0.0, 0.0))


def normalize_answer(s: str) -> str:
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", s).casefold())
    words = "".join(filter(_is_kept, folded)).split()
    return " ".join(word for word in words if word not in _ARTICLES)


def _is_kept(character: str) -> bool:
    """Not punctuation of any script, nor an invisible mark such as a soft hyphen."""
    return character not in string.punctuation and not unicodedata.category(character).startswith(("P", "Cf"))


def _overlap(predicted: str, expected: str) -> tuple[float, float, float]:
    given, wanted = Counter(predicted.split()), Counter(expected.split())
    shared = (given & wanted).total()
    if not shared or (predicted != expected and (predicted in _VERDICTS or expected in _VERDICTS)):
        return 0.0, 0.0, 0.0
    return 2 * shared / (given.total() + wanted.total()), shared / given.total(), shared / wanted.total()
