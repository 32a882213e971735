"""Turns the rows of a data file into prompts: keys, chat template and length limit."""

import gc
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from slimecp.errors import UsageError
from slimecp.generation.files import Row, read_rows
from slimecp.generation.files.row import MAX_NESTING, column_names, nests_too_deeply
from slimecp.generation.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

type Messages = list[dict[str, Any]]

_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content)"')
_SURROGATE = re.compile("[\ud800-\udfff]")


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


@dataclass(slots=True)
class Prompt:
    row: int
    content: str | Messages
    label: Any = None
    metadata: dict[str, Any] | None = None

    @property
    def tools(self) -> list[Any] | None:
        return self.metadata.get("tools") if self.metadata else None


def load_prompts(file: PromptFile, get_tokenizer: Callable[[], Tokenizer]) -> list[Prompt]:
    """Every row is checked before the tokenizer is asked for, so that a mistake shows at once."""
    try:
        keys = [key for key in (file.input_key, file.label_key, file.metadata_key, file.tool_key) if key]
        dotted, columns = [key for key in keys if "." in key], [name for key in keys for name in column_names(key)]
        with _collection_paused():
            rows = (_with_fields(row, dotted) for row in read_rows(file.path, file.input_key, columns))
            prompts = _corpus(rows, file) if file.documents else [_to_prompt(row, file) for row in rows]
        if not prompts:
            raise UsageError(f"{file.path} has no rows")
        if unlabelled := [prompt.row for prompt in prompts if prompt.label == ""]:
            logger.warning("%s: %d rows have an empty label, first row %d", file.path, len(unlabelled), unlabelled[0])
    except UsageError as error:
        raise UsageError(f"{file.flag}: {error}") from None
    if file.documents and is_plain_text(prompts):
        return prompts
    if file.apply_chat_template:
        tokenizer = get_tokenizer()
        if not tokenizer.chat_template:
            raise UsageError(f"--apply-chat-template: the tokenizer of {tokenizer.name_or_path} has no chat template")
        for prompt in prompts:
            prompt.content = _render(prompt, file, tokenizer)
    return prompts if file.max_tokens is None else _drop_long(prompts, file, file.max_tokens, get_tokenizer)


def is_plain_text(prompts: Sequence[Prompt]) -> bool:
    """Conversations that were saved as JSON text are not: training on their braces is never what was meant."""
    if not all(isinstance(prompt.content, str) for prompt in prompts):
        return False
    return not all(_MESSAGES_AS_TEXT.match(str(prompt.content)) for prompt in prompts)


def _corpus(rows: Iterable[Row], file: PromptFile) -> list[Prompt]:
    """Corpora that were made line by line keep their empty lines."""
    prompts: list[Prompt] = []
    first_blank = None
    for row in rows:
        if isinstance(text := row.values.get(file.input_key), str) and not text.strip():
            first_blank = first_blank or row
        else:
            prompts.append(_to_prompt(row, file))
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


def _to_prompt(row: Row, file: PromptFile) -> Prompt:
    content = _content(row, file.input_key)
    label = _required(row, file.label_key, "--label-key") if file.label_key else None
    metadata = _structure(row, file.metadata_key, dict, "--metadata-key")
    if tools := _structure(row, file.tool_key, list, "--tool-key"):
        metadata = {**(metadata or {}), "tools": tools}
    return Prompt(row.number, content, label, metadata)


def _required(row: Row, key: str, flag: str) -> Any:
    value = row.values.get(key)
    if value is None or value != value:  # pandas writes a missing value as NaN
        problem = f"{key!r} ({flag}) is null" if key in row.values else f"there is no key {key!r} ({flag})"
        raise row.error(f"{problem}; the row has {', '.join(map(repr, row.keys)) or 'no keys'}")
    return value


def _content(row: Row, key: str) -> str | Messages:
    value = _required(row, key, "--input-key")
    if row.only_text and _MESSAGES_AS_TEXT.match(value):
        value = _parse_cell(row, key, "--input-key")
    if not isinstance(value, str | list):
        raise row.error(f"{key!r} must be text or a list of messages, not {value!r:.60}")
    if not (value.strip() if isinstance(value, str) else value):
        raise row.error(f"{key!r} is empty")
    if isinstance(value, str):
        return _checked_text(row, key, value)
    return [_message(row, f"{key}[{position}]", message) for position, message in enumerate(value)]


def _message(row: Row, name: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise row.error(f"{name} must be a message with 'role' and 'content', not {message!r:.60}")
    content = message.get("content")
    if not isinstance(message.get("role"), str) or not (isinstance(content, str | list) or message.get("tool_calls")):
        raise row.error(f"{name} needs text under 'role' and 'content'; it is {message!r:.120}")
    if isinstance(content, str):
        _checked_text(row, name, content)
    elif content and any(not isinstance(part, dict) or part.get("type", "text") != "text" for part in content):
        raise row.error(f"{name} has a part that is not text; images, video and audio are not supported")
    # Parquet gives every message the fields of all the others, as nulls, and templates test for their presence.
    return {key: value for key, value in message.items() if value is not None or key == "content"}


def _checked_text(row: Row, name: str, text: str) -> str:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise row.error(f"{name} holds {half[0]!a}, half of a surrogate pair, which no tokenizer accepts")
    return text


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
        value = json.loads(row.values[key])
    except (ValueError, RecursionError) as error:
        raise row.error(f"{key!r} ({flag}) is text that is not valid JSON: {error}") from None
    if nests_too_deeply(value):
        raise row.error(f"{key!r} ({flag}) is nested more than the limit of {MAX_NESTING} levels")
    return value


def _render(prompt: Prompt, file: PromptFile, tokenizer: Tokenizer) -> str:
    messages = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
    options = {"tools": prompt.tools, "add_generation_prompt": True, **file.template_kwargs, "tokenize": False}
    try:
        return tokenizer.apply_chat_template(messages, **options)
    except Exception as error:  # a template is a program, and may raise anything
        raise UsageError(f"{file.flag}: {file.path}, row {prompt.row}: the chat template failed: {error}") from None


def _drop_long(
    prompts: list[Prompt], file: PromptFile, limit: int, get_tokenizer: Callable[[], Tokenizer]
) -> list[Prompt]:
    kept: list[Prompt] = []
    for batch in batched(prompts, 256):
        texts = [_counted_text(prompt, file, get_tokenizer) for prompt in batch]
        # A token covers at least one byte, so most prompts need not be tokenised.
        doubtful = [position for position, text in enumerate(texts) if len(text.encode()) >= limit]
        too_long = set()
        if doubtful:
            encoded = get_tokenizer()([texts[each] for each in doubtful], add_special_tokens=False, verbose=False)
            too_long = {each for each, ids in zip(doubtful, encoded["input_ids"], strict=True) if len(ids) > limit}
        kept += (prompt for position, prompt in enumerate(batch) if position not in too_long)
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
        return _render(prompt, file, get_tokenizer())
    return "\n".join(str(message.get("content") or "") for message in prompt.content)
