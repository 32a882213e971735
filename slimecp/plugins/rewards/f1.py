"""Word-overlap F1, as in SQuAD and HotpotQA."""

import string
from collections import Counter
from typing import Any

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = ("a", "an", "the")
_VERDICTS = (["yes"], ["no"], ["noanswer"])


def f1_score(response: str, label: Any) -> float:
    predicted, expected = _words(response), _words("" if label is None else str(label))
    if predicted != expected and (predicted in _VERDICTS or expected in _VERDICTS):
        return 0.0
    shared = (Counter(predicted) & Counter(expected)).total()
    return 2 * shared / (len(predicted) + len(expected)) if shared else 0.0


def _words(text: str) -> list[str]:
    return [word for word in text.lower().translate(_WITHOUT_PUNCTUATION).split() if word not in _ARTICLES]
