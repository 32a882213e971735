"""Plain text as training data for a language model: every token is scored, and none is dropped."""

import logging
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np

from slimecp.data.prompts import Prompt
from slimecp.data.tokenizer import Tokenizer
from slimecp.sample import Sample

logger = logging.getLogger(__name__)

_PIECE = "document_piece"  # in a prompt's metadata. Text cut between tokens would not always give them back
_MOST_ADDED_TOKENS = 4  # the two marks, and what a tokenizer may put before the text


def document_tokens(sample: Sample, tokenizer: Tokenizer) -> list[int]:
    """All but the first are to be scored."""
    if _PIECE in sample.metadata:
        return sample.metadata.pop(_PIECE).tolist()
    assert isinstance(sample.prompt, str)
    return _encode([sample.prompt], tokenizer)[0]


def cut_documents(documents: Sequence[Prompt], limit: int, tokenizer: Tokenizer, source: str) -> list[Prompt]:
    """A document of more than `limit` tokens becomes several prompts."""
    pieces: list[Prompt] = []
    for batch in batched(documents, 256):
        # A token covers at least one byte, so most documents need not be tokenised yet.
        texts = {n: str(each.content) for n, each in enumerate(batch)}
        doubtful = {n: text for n, text in texts.items() if len(text.encode()) + _MOST_ADDED_TOKENS > limit}
        tokens = dict(zip(doubtful, _encode(list(doubtful.values()), tokenizer), strict=True))
        for n, document in enumerate(batch):
            pieces += _pieces(document, tokens[n], limit, tokenizer) if len(tokens.get(n, ())) > limit else [document]
    if len(pieces) > len(documents):
        logger.info("%s: %d rows make %d samples of at most %d tokens", source, len(documents), len(pieces), limit)
    return pieces


def _encode(texts: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Between the start and end tokens. Without a start token, the end of an earlier text stands in for it."""
    if not texts:
        return []
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    start = end if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    return [
        (ids if ids[:1] == start else start + ids) + ([] if ids[-1:] == end else end)
        for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    ]


def _pieces(document: Prompt, tokens: list[int], limit: int, tokenizer: Tokenizer) -> Iterator[Prompt]:
    """Of even length, so that none is a stub. Each begins, unscored, with the last token of the one before."""
    targets = len(tokens) - 1
    count = -(-targets // max(1, limit - 1))
    for n in range(count):
        piece = tokens[n * targets // count : (n + 1) * targets // count + 1]
        metadata = {**(document.metadata or {}), _PIECE: np.array(piece, np.int32)}
        yield Prompt(document.row, tokenizer.decode(piece[1:], skip_special_tokens=True), document.label, metadata)
