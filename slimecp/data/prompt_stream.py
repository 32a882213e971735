"""The order in which prompts are served, epoch after epoch."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass

from slimecp.data.prompts import Prompt
from slimecp.sample import Sample


@dataclass
class Position:
    """All that a resumed job needs to go on with the same prompts. The names are slime's."""

    epoch_id: int = 0
    sample_offset: int = 0  # prompts served in this epoch
    sample_group_index: int = 0
    sample_index: int = 0


class PromptStream:
    """Without prompts it serves blank samples, for rollout functions that bring their own tasks."""

    def __init__(self, prompts: Sequence[Prompt], shuffle_seed: int | None = None) -> None:
        self.prompts = prompts
        self.position = Position()
        self._shuffle_seed = shuffle_seed
        self._order: list[int] = []
        self._ordered_epoch: int | None = None

    def next_group(self, size: int) -> list[Sample]:
        prompt = self._next_prompt() if self.prompts else Prompt(row=0, content="")
        position = self.position
        group = [
            Sample(
                group_index=position.sample_group_index,
                index=position.sample_index + member,
                prompt=copy.deepcopy(prompt.content),
                label=copy.deepcopy(prompt.label),
                metadata=copy.deepcopy(prompt.metadata or {}),
            )
            for member in range(size)
        ]
        position.sample_group_index += 1
        position.sample_index += size
        return group

    def _next_prompt(self) -> Prompt:
        position = self.position
        if position.sample_offset >= len(self.prompts):
            position.epoch_id += 1
            position.sample_offset = 0
        offset = position.sample_offset
        position.sample_offset += 1
        if self._shuffle_seed is None:
            return self.prompts[offset]
        if self._ordered_epoch != position.epoch_id:
            self._order = list(range(len(self.prompts)))
            random.Random(self._shuffle_seed + position.epoch_id).shuffle(self._order)
            self._ordered_epoch = position.epoch_id
        return self.prompts[self._order[offset]]
