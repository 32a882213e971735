"""Loads a Hugging Face tokenizer once per process."""

import functools
from typing import Any

from slimecp.errors import UsageError

type Tokenizer = Any  # transformers takes seconds to import, so its classes are not named in annotations


def load_tokenizer(name_or_path: str, **kwargs: Any) -> Tokenizer:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name_or_path, **kwargs)


def load_processor(name_or_path: str, **kwargs: Any) -> Any:
    """None for a model that reads only text, for which transformers gives its tokenizer."""
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(name_or_path, **kwargs)
    except (OSError, ValueError):
        return None
    return processor if hasattr(processor, "image_processor") else None


@functools.cache
def checkpoint_tokenizer(checkpoint: str | None, trust_remote_code: bool) -> Tokenizer:
    """The tokenizer of --hf-checkpoint."""
    if checkpoint is None:
        raise UsageError(
            "--hf-checkpoint is required: the chat template and the prompt-length limit need its tokenizer"
        )
    try:
        tokenizer = load_tokenizer(checkpoint, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and tokenizers raise many kinds, plain Exception among them
        raise UsageError(f"--hf-checkpoint: cannot load a tokenizer from {checkpoint}: {error}") from None
    # Given a config.json alone, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UsageError(f"--hf-checkpoint: {checkpoint} has no tokenizer files")
    return tokenizer
