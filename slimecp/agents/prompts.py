"""Turns a call's messages into the tokens that the engine reads.

Templates and parsers do not round-trip, so a reply that comes back is not rendered again: its sampled tokens stay, and
only the new messages are added. They are rendered behind a short stand-in for the history, which also shows whether the
template would now write that history otherwise, as Qwen's do when a new question makes them drop the reasoning.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slimecp.agents.history import Message
from slimecp.agents.images import FarTooLong, SessionImages
from slimecp.agents.parsing import Tools
from slimecp.agents.session import Prompt, Turn
from slimecp.agents.token_tree import Tokens, as_tokens
from slimecp.data.tokenizer import Tokenizer

MOST_BYTES_A_TOKEN = 16  # prose and code have 3 to 5
ALWAYS_TOKENISED_BYTES = 2**16

_TEXT, _REASONING = "stand_in_for_the_text", "stand_in_for_the_reasoning"
_QUESTION = {"role": "user", "content": "stand_in_for_the_question"}
_ANSWER = {"role": "assistant", "content": _TEXT}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Tools
    options: Mapping[str, Any]  # for the template
    images: SessionImages | None = None  # those that the messages' marks stand for


class PromptWriter:
    def __init__(self, tokenizer: Tokenizer, template_knows_reasoning: bool) -> None:
        self._tokenizer, self._knows_reasoning = tokenizer, template_knows_reasoning

    def write(self, call: Conversation, echoed: Turn | None, echo_at: int | None, context: int | None) -> Prompt:
        """`echoed` is the turn whose reply is the message at `echo_at`. `context` is in tokens."""
        _check_size([message["content"] for message in call.messages], context)
        if not getattr(self._tokenizer, "chat_template", None):  # its own code renders, perhaps straight to ids
            ids = self._apply(call, call.messages, tokenize=True, add_generation_prompt=True)
            return Prompt(as_tokens(ids["input_ids"] if isinstance(ids, Mapping) else ids))
        if echoed and echo_at is not None and (added := self._added_text(call, echoed, echo_at)) is not None:
            held, new = echoed.end.tokens(), self._with_images(call, added, context)
            # The template's end of a turn is left out as far as the model wrote it.
            (written,) = np.nonzero(new[: self._closing_length] == held[-1])
            return Prompt(np.concatenate([held, new[written[0] + 1 :] if len(written) else new]), echoed)
        return Prompt(self._with_images(call, self._render(call, call.messages), context))

    def _added_text(self, call: Conversation, turn: Turn, echo_at: int) -> str | None:
        """From the end of the reply's own text to the next reply. None if the template does more than add that."""
        system = [each for each in call.messages[:1] if each["role"] == "system"]
        reply = call.messages[echo_at] | _ANSWER | {"reasoning_content": _REASONING}
        new = call.messages[echo_at + 1 :]
        try:
            before = self._render(call, [*system, _QUESTION, reply], prompting=False)
            after = self._render(call, [*system, _QUESTION, reply, *new])
            later = self._render(call, [*system, _QUESTION, _ANSWER, _QUESTION, reply, *new])
            closing = self._closing
        except Exception:  # a template may raise anything. If the real messages are at fault, it will again
            return None
        added = closing + after[len(before) :]
        drops_reasoning = turn.reasoning and self._knows_reasoning and _REASONING not in before
        only_adds = before.endswith(closing) and after.startswith(before) and later.endswith(added)
        return added if only_adds and not drops_reasoning else None

    @functools.cached_property
    def _closing(self) -> str:
        """What the template writes after the text of a reply."""
        _, closing = self._render(Conversation([], None, {}), [_QUESTION, _ANSWER], prompting=False).split(_TEXT)
        return closing

    @functools.cached_property
    def _closing_length(self) -> int:
        """In tokens, without the white space at its end. At least one, for models that stop on the next role's mark."""
        return max(1, len(self._encode(self._closing.rstrip(), None)))

    def _render(self, call: Conversation, messages: list[Message], prompting: bool = True) -> str:
        return self._apply(call, messages, tokenize=False, add_generation_prompt=prompting)

    def _apply(self, call: Conversation, messages: list[Message], **how: bool) -> Any:
        return self._tokenizer.apply_chat_template(messages, **{**call.options, "tools": call.tools, **how})

    def _with_images(self, call: Conversation, text: str, context: int | None) -> Tokens:
        encode = functools.partial(self._encode, context=context)
        return call.images.encode(text, encode) if call.images else encode(text)

    def _encode(self, text: str, context: int | None) -> Tokens:
        _check_size([text], context)
        whole = text.encode(errors="replace").decode()  # JavaScript cuts a long result in the middle of an emoji
        return as_tokens(self._tokenizer.encode(whole, add_special_tokens=False))


def _check_size(texts: Sequence[str], context: int | None) -> None:
    if context:
        size = sum(len(text) if text.isascii() else len(text.encode(errors="replace")) for text in texts)
        if size > max(MOST_BYTES_A_TOKEN * context, ALWAYS_TOKENISED_BYTES):
            raise FarTooLong(f"prompt is too long: {size:,} bytes of text, for a context of {context:,} tokens")
