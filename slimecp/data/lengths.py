"""Finds the texts that have more tokens than a limit. Tokenising takes over 200 bytes of memory for each character."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched

from slimecp.data.tokenizer import Tokenizer

_PIECE_CHARACTERS = 2**14
_PIECES_AT_ONCE = 32  # they are tokenised in parallel
_TOKENS_PER_CUT = 16  # more than cutting a text once can add or remove


def longer_than(limit: int, texts: Iterable[str], get_tokenizer: Callable[[], Tokenizer]) -> Iterator[bool]:
    for batch in batched(texts, _PIECES_AT_ONCE):
        # A token covers at least one byte, so most texts need not be tokenised.
        doubtful = [len(text) >= limit or len(text.encode()) >= limit for text in batch]
        short = [text for text, doubt in zip(batch, doubtful, strict=True) if doubt and len(text) <= _PIECE_CHARACTERS]
        counts = iter(_counts(short, get_tokenizer()) if short else ())
        for text, doubt in zip(batch, doubtful, strict=True):
            if doubt and len(text) > _PIECE_CHARACTERS:
                yield _exceeds_in_pieces(limit, text, get_tokenizer())
            else:
                yield doubt and next(counts) > limit


def _exceeds_in_pieces(limit: int, text: str, tokenizer: Tokenizer) -> bool:
    """Only a text that comes within the cuts' error of the limit is tokenised whole."""
    count = error = 0
    for starts in batched(range(0, len(text), _PIECE_CHARACTERS), _PIECES_AT_ONCE):
        count += sum(_counts([text[start : start + _PIECE_CHARACTERS] for start in starts], tokenizer))
        error += _TOKENS_PER_CUT * len(starts)
        if count - error > limit:
            return True
    return count + error > limit and _counts([text], tokenizer)[0] > limit


def _counts(texts: list[str], tokenizer: Tokenizer) -> list[int]:
    return [len(ids) for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]
