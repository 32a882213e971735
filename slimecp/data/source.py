"""Supplies groups of samples to the rollout function. Users subclass these as they do slime's."""

import abc
import logging
from argparse import Namespace
from functools import cached_property
from typing import Any

from slimecp.data.mixture import MixedStream
from slimecp.data.prompt_stream import PromptStream
from slimecp.data.prompts import Prompt
from slimecp.data.settings import args_by_set, load_training_prompts
from slimecp.data.solved import SolvedPrompts
from slimecp.data.state import DataState, prompts_crc, read_state, state_path, write_state
from slimecp.errors import UsageError
from slimecp.hooks.args import complete_args
from slimecp.hooks.loading import configured_hook
from slimecp.sample import Group

logger = logging.getLogger(__name__)


class DataSource(abc.ABC):
    @abc.abstractmethod
    def get_samples(self, num_samples: int) -> list[Group]:
        """That many groups."""

    @abc.abstractmethod
    def add_samples(self, samples: list[Group]) -> None:
        """Takes back unfinished groups."""

    @abc.abstractmethod
    def save(self, rollout_id: int) -> None: ...

    @abc.abstractmethod
    def load(self, rollout_id: int | None = None) -> None:
        """Gets -1 on a fresh run."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Prompts per epoch."""


def _position_field(name: str) -> Any:
    return property(
        lambda source: getattr(source.stream.position, name),
        lambda source, value: setattr(source.stream.position, name, value),
    )


def _open_stream(args: Namespace) -> PromptStream:
    if not (args.rollout_global_dataset and args.prompt_data):
        return PromptStream([])
    loaded = [load_training_prompts(own, "--prompt-data", own.prompt_data) for own in args_by_set(args)]
    seed = args.rollout_seed if args.rollout_shuffle else None
    return (
        MixedStream(list(zip(args.prompt_sets, loaded, strict=True)), seed)
        if args.prompt_sets
        else PromptStream(loaded[0], seed)
    )


class RolloutDataSource(DataSource):
    """Serves --prompt-data."""

    epoch_id = _position_field("epoch_id")
    sample_offset = _position_field("sample_offset")
    sample_group_index = _position_field("sample_group_index")
    sample_index = _position_field("sample_index")

    def __init__(self, args: Namespace) -> None:
        self.args = args = complete_args(args)
        self.metadata: dict[str, Any] = {}
        self.buffer: list[Group] = []
        self.stream = _open_stream(args)
        self.stream.solved = SolvedPrompts(args) if args.skip_solved_after else None

    def __len__(self) -> int:
        return len(self.stream.prompts)

    def get_samples(self, num_samples: int) -> list[Group]:
        return [[*self.stream.next_group(self.args.n_samples_per_prompt)] for _ in range(num_samples)]

    def add_samples(self, samples: list[Group]) -> None:
        raise RuntimeError(f"{type(self).__name__} cannot take groups back; use RolloutDataSourceWithBuffer")

    def hold_out(self, count: int) -> list[Prompt]:
        """Removes the last `count` prompts from training, and returns them."""
        if count >= (rows := len(self.stream.prompts)):
            raise UsageError(f"--val-size holds out {count} of {rows} rows, which leaves none to train on")
        return self.stream.hold_out(count)

    def encode_state(self) -> bytes:
        count, solved = len(self.stream.prompts), self.stream.solved.records if self.stream.solved else {}
        return DataState(self.stream.position, count, self.metadata, self.buffer, self._prompts_crc, solved).encode()

    @cached_property
    def _prompts_crc(self) -> int:
        return prompts_crc(self.stream.prompts)

    def save(self, rollout_id: int) -> None:
        write_state(state_path(self.args.save, rollout_id), self.encode_state())

    def load(self, rollout_id: int | None = None) -> None:
        if rollout_id is None or rollout_id < 0 or not self.args.load:
            return
        state = read_state(state_path(self.args.load, rollout_id))
        if state.prompt_count != len(self.stream.prompts):
            counts = state.prompt_count, len(self.stream.prompts)
            logger.warning("The checkpoint was made with %d prompts and there are now %d: their order differs", *counts)
        elif state.prompts_crc is not None and state.prompts_crc != self._prompts_crc:
            logger.warning(
                "The prompts of --prompt-data %s have changed since the checkpoint, in their content, order or "
                "template. The job goes on in the new ones, after the first %d of this epoch",
                *(self.args.prompt_data, state.position.sample_offset),
            )
        self.stream.position, self.metadata, self.buffer = state.position, state.metadata, state.buffer
        if self.stream.solved and state.prompts_crc == self._prompts_crc:  # else its rows are other prompts now
            self.stream.solved.records = state.solved


class RolloutDataSourceWithBuffer(RolloutDataSource):
    """Serves the groups that were handed back first."""

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self.buffer_filter = configured_hook(self.args, "buffer_filter_path") or pop_first

    def get_samples(self, num_samples: int) -> list[Group]:
        buffered = self.buffer_filter(self.args, None, self.buffer, num_samples) if self.buffer and num_samples else []
        return [*buffered, *super().get_samples(num_samples - len(buffered))]

    def add_samples(self, samples: list[Group]) -> None:
        size = self.args.n_samples_per_prompt
        if any(not isinstance(group, list) or len(group) != size for group in samples):
            raise ValueError(f"add_samples takes a list of groups, each a list of {size} samples")
        self.buffer += samples

    def get_buffer_length(self) -> int:
        return len(self.buffer)

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.metadata.update(metadata)

    def get_metadata(self) -> dict[str, Any]:
        return self.metadata


def pop_first(args: Namespace, rollout_id: int | None, buffer: list[Group], num_samples: int) -> list[Group]:
    oldest = buffer[:num_samples]
    del buffer[:num_samples]
    return oldest
