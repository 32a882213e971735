"""Data files for a plugin's own data source."""

import copy
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from slimecp.data.files import read_rows
from slimecp.data.launch_prompts import as_at_launch
from slimecp.data.prompts import PromptFile, load_prompts
from slimecp.data.tokenizer import Tokenizer
from slimecp.errors import UsageError
from slimecp.generation.state import GenerateState
from slimecp.images.format import Sizes, job_sizes
from slimecp.images.samples import inputs_of
from slimecp.sample import Sample


def read_file(path: str) -> Iterator[dict[str, Any]]:
    """Every column of every row. A table's header is its first line."""
    return (row.values for row in read_rows(str(path), "", ()))


class Dataset:
    def __init__(
        self,
        path: str,
        tokenizer: Tokenizer,
        processor: Any,
        max_length: int | None,
        *,
        prompt_key: str = "text",
        label_key: str | None = None,
        tool_key: str | None = None,
        metadata_key: str | None = "metadata",
        multimodal_keys: Any = None,
        seed: int = 42,
        apply_chat_template: bool = False,
        apply_chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if other := sorted(set(multimodal_keys or ()) - {"image"}):
            raise UsageError(f"Dataset: multimodal_keys has {other[0]}, but only images are supported")
        keys = prompt_key, label_key, metadata_key, tool_key
        file = PromptFile(
            "Dataset", str(path), *keys, apply_chat_template, apply_chat_template_kwargs or {}, max_length
        )
        if multimodal_keys or processor:
            state = GenerateState.current()
            sizes = (state and job_sizes(state.args)) or Sizes()
            file = replace(file, image_sizes=sizes, multimodal_keys=multimodal_keys)
        self.origin_samples = [
            Sample(prompt=p.content, label=p.label, metadata=p.metadata or {}, multimodal_inputs=inputs_of(p.images))
            for p in as_at_launch(file, lambda: load_prompts(file, lambda: tokenizer))
        ]
        self.samples, self.seed, self.epoch_id = self.origin_samples, seed, -1

    def shuffle(self, new_epoch_id: int) -> None:
        self.samples, self.epoch_id = copy.copy(self.origin_samples), new_epoch_id
        random.Random(self.seed + new_epoch_id).shuffle(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]

    def __len__(self) -> int:
        return len(self.samples)
