"""Keeps requests within the tokens that an engine can hold, since SGLang refuses one that might outgrow them."""

import logging
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from slimecp.data.prompts import Prompt
from slimecp.data.tokenizer import Tokenizer
from slimecp.errors import UsageError

logger = logging.getLogger(__name__)

_SGLANG_DEFAULT_BUDGET = 128
_MOST_SPECIAL_TOKENS = 8  # that a tokenizer adds around a text


@dataclass
class Window:
    tokens: int  # of prompt and response together
    tokenizer: Callable[[], Tokenizer]
    _warned: bool = False

    def fit(self, payload: Any) -> Any | None:
        """The request with a budget that fits, or None if its input leaves no room."""
        params = payload.get("sampling_params") or {} if isinstance(payload, Mapping) else None
        if not isinstance(params, Mapping):
            return payload
        budget = params.get("max_new_tokens", _SGLANG_DEFAULT_BUDGET)
        if budget == 0:  # it only scores its input
            return payload
        wanted = budget or 1  # without a budget, SGLang stops at the window
        room = self.tokens - self._length(request_input(payload), self.tokens - wanted)
        if wanted <= room:
            return payload
        if not self._warned:
            self._warned = True
            logger.warning("Responses are cut short where they would outgrow the engines' %d tokens", self.tokens)
        if room <= 0:
            return None
        least = {"min_new_tokens": room} if (params.get("min_new_tokens") or 0) > room else {}
        return {**payload, "sampling_params": {**params, "max_new_tokens": room, **least}}

    def check_prompts(self, prompts: Sequence[Prompt], source: str, limit_flag: str) -> None:
        for prompt in prompts:
            added = prompt.added_tokens
            length = added + self._length(prompt.content, self.tokens - 1 - added, special_tokens=False)
            if length >= self.tokens:
                raise UsageError(
                    f"{source}, row {prompt.row}: the prompt has {length} tokens, and the engines hold {self.tokens} "
                    f"with the response. {limit_flag} {self.tokens - 1} drops such rows. The window is the smaller "
                    "of the engines' context length (--sglang-context-length) and their cache"
                )

    def _length(self, content: Any, harmless: int, special_tokens: bool = True) -> int:
        """In tokens. 0 for a batch, and for a text whose bytes show that it has at most `harmless` of them."""
        if isinstance(content, str):
            if len(content.encode(errors="replace")) + _MOST_SPECIAL_TOKENS <= harmless:
                return 0
            return len(self.tokenizer().encode(content, add_special_tokens=special_tokens))
        is_filled = isinstance(content, Sequence | np.ndarray) and len(content) > 0
        return len(content) if is_filled and not _is_nested(content[0]) else 0


def request_input(payload: Mapping[str, Any]) -> Any:
    """Its token ids, or else its text."""
    ids = payload.get("input_ids")
    return ids if isinstance(ids, Sized) and len(ids) else payload.get("text")


def no_room_reply() -> dict[str, Any]:
    """What SGLang answers when a budget is used up before the first token."""
    meta_info = {"finish_reason": {"type": "length", "length": 0}, "output_token_logprobs": [], "completion_tokens": 0}
    return {"text": "", "output_ids": [], "meta_info": meta_info}


def _is_nested(item: Any) -> bool:
    return isinstance(item, Sequence | Mapping | np.ndarray)
