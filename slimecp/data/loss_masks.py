"""Tokenises a conversation for supervised training, as it is served, and marks the assistant's tokens."""

import functools
import os.path
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slimecp.data.chat_template import ChatTemplate, Tools
from slimecp.data.messages import Messages, clean_messages, reasoning_of
from slimecp.data.tokenizer import Tokenizer

type _Span = tuple[int, int]  # of characters

_THINK_LINE = "<think>\n"
_DISTILL_ASSISTANT = "<\uff5cAssistant\uff5c>"  # DeepSeek's distilled Qwen models; the bars are full-width
_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}


class _Marks(NamedTuple):
    """What a template puts around an assistant's turn."""

    header: str
    end: str
    served_opening: str = ""  # what the generation prompt adds to the header, and the model therefore never writes


_CHATML = _Marks("<|im_start|>assistant\n", "<|im_end|>", _THINK_LINE)


class LossMasker:
    """`rule` is --loss-mask-type."""

    def __init__(self, tokenizer: Tokenizer, rule: str, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, template_kwargs)
        self._rule = "distill_qwen" if rule == "qwen" and _DISTILL_ASSISTANT in tokenizer.get_added_vocab() else rule

    def encode(self, messages: Messages, tools: Tools = None) -> tuple[list[int], list[int]]:
        """The tokens, and the mask of the response, which starts at the first trained token."""
        messages = clean_messages(messages)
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

    def render(self, messages: Messages, tools: Tools = None) -> tuple[str, list[_Span]]:
        """The text and its trained spans. This is the cheap part, and the only one that can fail."""
        messages = clean_messages(messages)
        if self._rule == "distill_qwen":
            return self._last_message_as_written(messages, tools)
        self._template.check_nothing_is_dropped(messages, tools)
        whole, turns = self._turns(messages, tools)
        pieces, spans, length, done = [], [], 0, 0
        for message, (start, end) in zip(_assistants(messages), turns, strict=True):
            turn = whole[start:end]
            if self._rule == "qwen3" and reasoning_of(message) and "</think>" not in turn:
                alone, ((alone_start, alone_end),) = self._turns([_QUESTION, message], None)
                turn = alone[alone_start:alone_end]
            pieces += [whole[done:start], turn]
            length += start - done + len(turn)
            done = end
            if _is_trained(message):
                spans.append((length - len(turn) + self._served_length(turn), length))
        return "".join([*pieces, whole[done:]]), spans

    def _turns(self, messages: Messages, tools: Tools) -> tuple[str, list[_Span]]:
        """The whole rendering, and each assistant turn in it from after its header."""
        text = searched = self._template.render(messages, tools)
        header, end_mark, _ = self._marks
        count = len(_assistants(messages))
        if self._rule != "qwen3_5":  # a message may quote the marks, which are plain words in some templates
            blanked = _blanked([messages, tools], [header.strip() or header, end_mark.strip() or end_mark])
            searched = text if blanked == [messages, tools] else self._template.render(*blanked)
        if (headers := searched.count(header)) != count or len(searched) != len(text):
            raise ValueError(f"{count} assistant messages were rendered with {headers} {header!r} lines")
        turns, end = [], 0
        for _ in range(count):
            start = searched.index(header, end) + len(header)
            end = searched.index(end_mark, start) + len(end_mark)
            end += self._rule == "qwen3_5" and text.startswith("\n", end)
            turns.append((start, end))
        return text, turns

    def _served_length(self, turn: str) -> int:
        opening = self._marks.served_opening
        if turn.startswith(opening):
            return len(opening)
        return len(_THINK_LINE) if opening.startswith(_THINK_LINE) and turn.startswith(_THINK_LINE) else 0

    @functools.cached_property
    def _marks(self) -> _Marks:
        if self._rule == "qwen3_5":
            return _CHATML
        render = self._template.render
        asked, prompted = render([_QUESTION]), render([_QUESTION], generation_prompt=True)
        answered, continued = render([_QUESTION, _ANSWER]), render([_QUESTION, _ANSWER, _QUESTION])
        before, _, after = answered.partition(_ANSWER["content"])
        opening = prompted[len(_shared(asked, prompted)) :]
        header = _shared(opening.partition("<think>")[0], before[len(prompted) - len(opening) :])
        header = header or before.partition(_QUESTION["content"])[2]  # some templates have no generation prompt
        end = _shared(after, continued.partition(_ANSWER["content"])[2])
        if not header or not end:
            raise ValueError("the chat template does not mark where the assistant's turn begins and ends")
        return _Marks(header, end, opening.removeprefix(header))

    def _last_message_as_written(self, messages: Messages, tools: Tools) -> tuple[str, list[_Span]]:
        *context, answer = messages
        if answer["role"] != "assistant":
            raise ValueError("the last message is not the assistant's")
        if answer.get("tool_calls"):
            raise ValueError("it trains on the last message's content alone, which would drop its tool calls")
        self._template.check_nothing_is_dropped(context, tools)
        prompt = self._template.render(context, tools, generation_prompt=True)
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


class MultiTurnLossMaskGenerator:
    """`LossMasker` as slime's plugins call it."""

    def __init__(self, tokenizer: Tokenizer, tokenizer_type: str = "qwen") -> None:
        if tokenizer_type not in ("qwen", "qwen3", "qwen3_5", "distill_qwen"):
            raise ValueError(f"tokenizer_type {tokenizer_type!r} is not one of --loss-mask-type's values")
        self.tokenizer, self.tokenizer_type = tokenizer, tokenizer_type
        self._masker = LossMasker(tokenizer, tokenizer_type)

    def get_loss_mask(self, messages: Messages, tools: Tools = None) -> tuple[list[int], list[int]]:
        """The mask is as long as the tokens."""
        tokens, mask = self._masker.encode(messages, tools)
        return tokens, [0] * (len(tokens) - len(mask)) + mask

    def get_response_lengths(self, loss_masks: Sequence[list[int]]) -> list[int]:
        return [len(mask) - mask.index(1) if 1 in mask else 0 for mask in loss_masks]


def loses_reasoning(messages: Messages, text: str) -> bool:
    """Whether a trained turn's reasoning is missing from the rendering."""
    position = 0
    for thought in (reasoning_of(message) for message in _assistants(messages) if _is_trained(message)):
        if (found := text.find(thought, position)) < 0:
            return True
        position = found + len(thought)
    return False


def _assistants(messages: Messages) -> Messages:
    return [message for message in messages if message["role"] == "assistant"]


def _is_trained(message: Mapping[str, Any]) -> bool:
    return message.get("step_loss_mask", 1) == 1


def _shared(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (they are text)


def _blanked(value: Any, marks: list[str]) -> Any:
    """With each mark replaced by as many other characters."""
    if isinstance(value, str):
        return functools.reduce(lambda text, mark: text.replace(mark, "_" * len(mark)), marks, value)
    if isinstance(value, dict):
        return {key: item if key == "role" else _blanked(item, marks) for key, item in value.items()}
    return [_blanked(item, marks) for item in value] if isinstance(value, list) else value
