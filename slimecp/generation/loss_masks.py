"""Tokenises a conversation for supervised training, and marks the assistant's tokens."""

import functools
import os.path
from collections.abc import Mapping
from typing import Any

import numpy as np

from slimecp.generation.prompts import Messages
from slimecp.generation.tokenizer import Tokenizer

type _Tools = list[Any] | None
type _Span = tuple[int, int]  # of characters

_ASSISTANT_HEADER = "<|im_start|>assistant\n"
_THINK_LINE = "<think>\n"
_END_OF_TURN = "<|im_end|>"
_DISTILL_ASSISTANT = "<\uff5cAssistant\uff5c>"  # DeepSeek's distilled Qwen models; the bars are full-width
_PROBE = {"role": "user", "content": "probe"}


class LossMasker:
    """`rule` is --loss-mask-type."""

    def __init__(self, tokenizer: Tokenizer, rule: str, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._template_kwargs = dict(template_kwargs or {})
        self._rule = "distill_qwen" if rule == "qwen" and _DISTILL_ASSISTANT in tokenizer.get_added_vocab() else rule

    def encode(self, messages: Messages, tools: _Tools = None) -> tuple[list[int], list[int]]:
        """The tokens, and the mask of the response, which starts at the first trained token."""
        text, spans = self.render(messages, tools)
        if self._rule == "distill_qwen":  # the answer is tokenised apart, as it would be sampled
            cut = len(text) - len(messages[-1]["content"])
            prompt, answer = (
                self._tokenizer.encode(part, add_special_tokens=False) for part in (text[:cut], text[cut:])
            )
            tokens, mask = prompt + answer, [0] * len(prompt) + [int(bool(spans))] * len(answer)
        else:
            tokens, mask = self._tokenise(text, spans)
        response_start = mask.index(1) if 1 in mask else len(mask) - 1
        return tokens, mask[response_start:]

    def render(self, messages: Messages, tools: _Tools = None) -> tuple[str, list[_Span]]:
        """The text and its trained spans. This is the cheap part, and the only one that can fail."""
        if self._rule == "distill_qwen":
            return self._last_message_as_written(messages, tools)
        if self._rule == "qwen3_5":
            return self._rendered_whole(messages, tools)
        return self._rendered_by_message(messages, tools)

    def _rendered_whole(self, messages: Messages, tools: _Tools) -> tuple[str, list[_Span]]:
        text = self._apply_template(messages, tools)
        turns = [message for message in messages if message["role"] == "assistant"]
        if (headers := text.count(_ASSISTANT_HEADER)) != len(turns):
            raise ValueError(
                f"{len(turns)} assistant messages were rendered with {headers} {_ASSISTANT_HEADER!r} lines"
            )
        spans, end = [], 0
        for message in turns:
            start = text.index(_ASSISTANT_HEADER, end) + len(_ASSISTANT_HEADER)
            start += len(_THINK_LINE) if text.startswith(_THINK_LINE, start) else 0
            end = text.index(_END_OF_TURN, start) + len(_END_OF_TURN)
            end += text.startswith("\n", end)
            if _is_trained(message):
                spans.append((start, end))
        return text, spans

    def _rendered_by_message(self, messages: Messages, tools: _Tools) -> tuple[str, list[_Span]]:
        """Templates drop the reasoning of earlier turns from a whole conversation; `qwen3` keeps it this way."""
        opening = next((at for at, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
        text, spans = self._apply_template(messages[:opening], tools) if opening else "", []
        for message in messages[opening:]:
            if self._rule == "qwen3":
                turn = _after(self._probe, self._apply_template([_PROBE, message]))
            else:
                turn = _after(self._default_system_turn, self._apply_template([message]))
            if message["role"] == "assistant" and _is_trained(message):
                header = os.path.commonprefix([self._generation_prompt, turn])  # noqa: RUF071 (they are text)
                spans.append((len(text) + len(header), len(text) + len(turn)))
            text += turn
        return text, spans

    def _last_message_as_written(self, messages: Messages, tools: _Tools) -> tuple[str, list[_Span]]:
        *context, answer = messages
        if answer["role"] != "assistant":
            raise ValueError("the last message is not the assistant's")
        prompt = self._apply_template(context, tools, generation_prompt=True)
        text = prompt + answer["content"]
        return text, [(len(prompt), len(text))] if _is_trained(answer) else []

    def _tokenise(self, text: str, spans: list[_Span]) -> tuple[list[int], list[int]]:
        """A token that overlaps a span is trained."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.asarray(encoded["offset_mapping"]).T
        mask = np.zeros(len(starts), dtype=np.int8)
        for start, end in spans:
            mask[np.searchsorted(ends, start, side="right") : np.searchsorted(starts, end)] = 1
        return encoded["input_ids"], mask.tolist()

    def _apply_template(self, messages: Messages, tools: _Tools = None, generation_prompt: bool = False) -> str:
        options = self._template_kwargs | {"add_generation_prompt": generation_prompt, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **{"tools": tools} | options)

    @functools.cached_property
    def _probe(self) -> str:
        return self._apply_template([_PROBE])

    @functools.cached_property
    def _generation_prompt(self) -> str:
        return _after(self._probe, self._apply_template([_PROBE], generation_prompt=True))

    @functools.cached_property
    def _default_system_turn(self) -> str:
        return self._probe.removesuffix(_after(self._probe, self._apply_template([_PROBE, _PROBE])))


def _is_trained(message: Mapping[str, Any]) -> bool:
    return message.get("step_loss_mask", 1) == 1


def _after(prefix: str, text: str) -> str:
    if text.startswith(prefix):
        return text[len(prefix) :]
    raise ValueError("the chat template does not render this message apart from the others")
