"""Turns the rows of a data file into prompts: keys, chat template and length limit."""

import gc
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from slimecp.data.chat_template import ChatTemplate
from slimecp.data.files import Row, read_rows
from slimecp.data.files.literals import parse_structure
from slimecp.data.files.row import column_names
from slimecp.data.lengths import longer_than
from slimecp.data.messages import MarkImage, Messages, checked_text, clean_messages, clean_tools, messages_in_text
from slimecp.data.row_images import RowImages
from slimecp.data.tokenizer import Tokenizer
from slimecp.errors import UsageError
from slimecp.images.format import PAD, Sizes
from slimecp.images.sources import ImageFile

logger = logging.getLogger(__name__)

# What JSON makes of \boxed, \frac, \times, \right or \neq when the backslash is not doubled.
_EATEN_LATEX = re.compile(
    r"\x08[a-z]+|\f(?:rac|orall|box|lat)|\t(?:imes|ext[a-z]*\{|heta|frac|ilde|riangle|an[\\(^]|(?:o|au)[\\_^])"
    r"|\r(?:ight[\\)\]|.a]|ho\b|angle|floor|ceil)|\n(?:eq[ \\\d]|abla|otin)"
)


@dataclass(frozen=True)
class PromptFile:
    """A data file and how to read it."""

    flag: str  # the option that named the file, for messages
    path: str
    input_key: str = "input"
    label_key: str | None = None
    metadata_key: str | None = "metadata"
    tool_key: str | None = "tools"
    apply_chat_template: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    documents: bool = False  # a file of plain text is a corpus: blank rows are skipped, and long ones kept
    image_sizes: Sizes | None = None  # None in a job without images
    multimodal_keys: Mapping[str, str] | None = None

    @property
    def image_key(self) -> str | None:
        return (self.multimodal_keys or {}).get("image")


@dataclass(slots=True)
class Prompt:
    row: int
    content: str | Messages
    label: Any = None
    metadata: dict[str, Any] | None = None
    images: tuple[ImageFile, ...] = ()  # the text has one placeholder for each

    @property
    def added_tokens(self) -> int:
        """By which its images lengthen the tokenised text."""
        return sum(image.tokens - 1 for image in self.images)

    @property
    def tools(self) -> list[Any] | None:
        return self.metadata.get("tools") if self.metadata else None


def load_prompts(file: PromptFile, get_tokenizer: Callable[[], Tokenizer]) -> list[Prompt]:
    """Every row is checked before the tokenizer is asked for, so that a mistake shows at once."""
    try:
        keys = [
            key for key in (file.input_key, file.label_key, file.metadata_key, file.tool_key, file.image_key) if key
        ]
        images = RowImages(file.image_sizes, file.image_key) if file.image_sizes else None
        dotted, columns = [key for key in keys if "." in key], [name for key in keys for name in column_names(key)]
        with _collection_paused():
            rows = (_with_fields(row, dotted) for row in read_rows(file.path, file.input_key, columns))
            prompts = _corpus(rows, file, images) if file.documents else [_to_prompt(row, file, images) for row in rows]
        if images:
            images.finish()
        if not prompts:
            raise UsageError(f"{file.path} has no rows")
        if unlabelled := [prompt.row for prompt in prompts if prompt.label == ""]:
            logger.warning("%s: %d rows have an empty label, first row %d", file.path, len(unlabelled), unlabelled[0])
        _warn_of_eaten_latex(prompts, file)
    except UsageError as error:
        raise UsageError(f"{file.flag}: {error}") from None
    if file.documents and is_plain_text(prompts):
        if row := next((prompt.row for prompt in prompts if prompt.images), None):
            raise UsageError(f"{file.flag}: {file.path}, row {row}: for SFT, a row with images must be a conversation")
        return prompts
    if file.apply_chat_template:
        tokenizer = get_tokenizer()
        if not tokenizer.chat_template:
            raise UsageError(f"--apply-chat-template: the tokenizer of {tokenizer.name_or_path} has no chat template")
        template = ChatTemplate(tokenizer, file.template_kwargs)
        for prompt in prompts:
            prompt.content = _render(prompt, file, template, check=True)
    return prompts if file.max_tokens is None else _drop_long(prompts, file, file.max_tokens, get_tokenizer)


def is_plain_text(prompts: Sequence[Prompt]) -> bool:
    return bool(prompts) and all(isinstance(prompt.content, str) for prompt in prompts)


def _corpus(rows: Iterable[Row], file: PromptFile, images: RowImages | None) -> list[Prompt]:
    """Corpora that were made line by line keep their empty lines. One may also quote a list of messages."""
    prompts: list[Prompt] = []
    first_blank = None
    for row in rows:
        if isinstance(text := row.values.get(file.input_key), str) and not text.strip():
            first_blank = first_blank or row
        else:
            prompts.append(_to_prompt(row, file, images, text_stays=is_plain_text(prompts[:1])))
    if first_blank and not is_plain_text(prompts):
        raise first_blank.error(f"{file.input_key!r} is empty")
    return prompts


@contextmanager
def _collection_paused() -> Iterator[None]:
    """Rows hold no cycles, and the collector would walk all the earlier ones again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _with_fields(row: Row, dotted_keys: list[str]) -> Row:
    for key in dotted_keys:
        column = next((name for name in column_names(key) if name in row.values), key)
        if column == key:
            continue
        value = _parse_cell(row, column, key) if isinstance(row.values[column], str) else row.values[column]
        for name in key.removeprefix(f"{column}.").split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            row = row._replace(values=row.values | {key: value})
    return row


def _to_prompt(row: Row, file: PromptFile, images: RowImages | None, text_stays: bool = False) -> Prompt:
    try:
        content = _content(row, file.input_key, text_stays, images.mark_part if images else None)
        label = _required(row, file.label_key, "--label-key") if file.label_key else None
        metadata = _structure(row, file.metadata_key, dict, "--metadata-key")
        if tools := _structure(row, file.tool_key, list, "--tool-key"):
            metadata = {**(metadata or {}), "tools": clean_tools(tools, f"{file.tool_key!r} (--tool-key)")}
    except ValueError as error:
        raise row.error(str(error)) from None
    prompt = Prompt(row.number, content, label, metadata)
    if images:
        prompt.content = images.marked(row, content, partial(setattr, prompt, "images"))
    return prompt


def _required(row: Row, key: str, flag: str) -> Any:
    value = row.values.get(key)
    if value is None or value != value:  # pandas writes a missing value as NaN
        problem = f"{key!r} ({flag}) is null" if key in row.values else f"there is no key {key!r} ({flag})"
        raise row.error(f"{problem}; the row has {', '.join(map(repr, row.keys)) or 'no keys'}")
    return value


def _content(row: Row, key: str, text_stays: bool, mark_image: MarkImage | None) -> str | Messages:
    value = _required(row, key, "--input-key")
    if isinstance(value, str) and not text_stays:  # a spreadsheet cuts a long cell short
        value = messages_in_text(value, f"{key!r} (--input-key)", may_be_cut=row.only_text) or value
    if not isinstance(value, str | list):
        raise row.error(f"{key!r} must be text or a list of messages, not {value!r:.60}")
    if not (value.strip() if isinstance(value, str) else value):
        raise row.error(f"{key!r} is empty")
    return checked_text(value, key) if isinstance(value, str) else clean_messages(value, key, mark_image)


def _structure(row: Row, key: str | None, kind: type, flag: str) -> Any:
    """An optional object or list, which may be stored as JSON text."""
    if key is None or not (value := row.values.get(key)) or value != value:
        return None
    if isinstance(value, str):
        value = _parse_cell(row, key, flag)
    if value is not None and not isinstance(value, kind):
        raise row.error(f"{key!r} ({flag}) must be {'an object' if kind is dict else 'a list'}, not {value!r:.60}")
    return value


def _parse_cell(row: Row, key: str, flag: str) -> Any:
    try:
        return parse_structure(row.values[key])
    except ValueError as error:
        raise row.error(f"{key!r} ({flag}) is {error}") from None


def _warn_of_eaten_latex(prompts: Sequence[Prompt], file: PromptFile) -> None:
    found = [
        (prompt.row, match[0])
        for prompt in prompts
        if (match := next(filter(None, map(_EATEN_LATEX.search, _texts(prompt))), None))
    ]
    if found:
        logger.warning(
            "%s: %d rows hold a control character where LaTeX seems meant, first row %d: %r. In JSON and in Python "
            "strings a backslash is written twice",
            file.path,
            len(found),
            *found[0],
        )


def _texts(prompt: Prompt) -> list[str]:
    texts = [prompt.content] if isinstance(prompt.content, str) else [each["content"] for each in prompt.content]
    labels = prompt.label if isinstance(prompt.label, list) else [prompt.label]
    return texts + [label for label in labels if isinstance(label, str)]


def _render(prompt: Prompt, file: PromptFile, template: ChatTemplate, check: bool = False) -> str:
    messages = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
    try:
        if check and not isinstance(prompt.content, str):
            template.check_nothing_is_dropped(messages, prompt.tools)
        text = template.render(messages, prompt.tools, file.template_kwargs.get("add_generation_prompt", True))
        if prompt.images and text.count(PAD) != len(prompt.images):
            raise ValueError(f"it shows {text.count(PAD)} of the {len(prompt.images)} images")
        return text
    except Exception as error:  # a template is a program, and may raise anything
        raise UsageError(f"{file.flag}: {file.path}, row {prompt.row}: the chat template failed: {error}") from None


def _drop_long(
    prompts: list[Prompt], file: PromptFile, limit: int, get_tokenizer: Callable[[], Tokenizer]
) -> list[Prompt]:
    too_long = (
        is_long
        for added, alike in groupby(prompts, lambda prompt: prompt.added_tokens)
        for is_long in longer_than(limit - added, (_counted_text(p, file, get_tokenizer) for p in alike), get_tokenizer)
    )
    kept = [prompt for prompt, is_long in zip(prompts, too_long, strict=True) if not is_long]
    if not kept:
        raise UsageError(
            f"{file.flag}: all {len(prompts)} prompts of {file.path} are longer than the limit of {limit} tokens "
            "(--rollout-max-prompt-len, --eval-max-prompt-len)"
        )
    if dropped := len(prompts) - len(kept):
        logger.warning("%s: dropped %d of %d prompts longer than %d tokens", file.path, dropped, len(prompts), limit)
    return kept


def _counted_text(prompt: Prompt, file: PromptFile, get_tokenizer: Callable[[], Tokenizer]) -> str:
    if isinstance(prompt.content, str):
        return prompt.content
    if get_tokenizer().chat_template:
        return _render(prompt, file, ChatTemplate(get_tokenizer(), file.template_kwargs), check=file.documents)
    return "\n".join(str(message.get("content") or "") for message in prompt.content)
