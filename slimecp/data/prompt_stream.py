"""The order in which prompts are served, epoch after epoch."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from slimecp.config.sections.generation import PromptSet
from slimecp.data.prompts import Prompt
from slimecp.data.solved import SolvedPrompts
from slimecp.images.samples import inputs_of
from slimecp.sample import Sample


@dataclass
class Position:
    """All that a resumed job needs to go on with the same prompts. The names are slime's."""

    epoch_id: int = 0
    sample_offset: int = 0  # prompts served in this epoch
    sample_group_index: int = 0
    sample_index: int = 0
    sets: dict[str, "Position"] = field(default_factory=dict)  # of a mixture, by name
    credit: float = 0.0  # the draws that such a set is owed


class PromptStream:
    """Without prompts it serves blank samples, for rollout functions that bring their own tasks."""

    def __init__(
        self, prompts: Sequence[Prompt], shuffle_seed: int | None = None, source: PromptSet | None = None
    ) -> None:
        self.solved: SolvedPrompts | None = None
        self._set = source
        self.prompts = prompts
        self.position = Position()
        self._shuffle_seed = shuffle_seed
        self._order: list[int] = []
        self._ordered_epoch: int | None = None

    def next_group(self, size: int) -> list[Sample]:
        prompt, source = self.next_prompt() if self.prompts else (Prompt(row=0, content=""), None)
        position = self.position
        group = [
            Sample(
                group_index=position.sample_group_index,
                index=position.sample_index + member,
                prompt=copy.deepcopy(prompt.content),
                label=copy.deepcopy(prompt.label),
                metadata=copy.deepcopy(prompt.metadata or {}),
                source_row=prompt.row if self.prompts else None,
                multimodal_inputs=inputs_of(prompt.images),
            )
            for member in range(size)
        ]
        if source:
            for sample in group:
                _mark(sample, source)
        position.sample_group_index += 1
        position.sample_index += size
        return group

    def hold_out(self, count: int) -> list[Prompt]:
        """Removes the last `count` prompts, and returns them."""
        prompts = list(self.prompts)
        self.prompts = prompts[:-count]
        return prompts[-count:]

    def next_prompt(self) -> tuple[Prompt, PromptSet | None]:
        name = self._set.name if self._set else None
        while True:  # a rest gets shorter with each turn that it skips
            prompt = self._at(self._advance())
            if not (self.solved and self.solved.skips(name, prompt.row)):
                return prompt, self._set

    def _advance(self) -> int:
        position = self.position
        if position.sample_offset >= len(self.prompts):
            position.epoch_id += 1
            position.sample_offset = 0
        position.sample_offset += 1
        return position.sample_offset - 1

    def _at(self, offset: int) -> Prompt:
        if self._shuffle_seed is None:
            return self.prompts[offset]
        if self._ordered_epoch != (epoch := self.position.epoch_id):
            self._order = list(range(len(self.prompts)))
            random.Random(self._shuffle_seed + epoch).shuffle(self._order)
            self._ordered_epoch = epoch
        return self.prompts[self._order[offset]]


def _mark(sample: Sample, source: PromptSet) -> None:
    sample.source, sample.generate_function_path = source.name, source.custom_generate_function_path
    sample.custom_rm_path = source.custom_rm_path
    if source.rm_type:
        sample.metadata.setdefault("rm_type", source.rm_type)
