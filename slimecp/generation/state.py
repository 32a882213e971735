"""What the rollout-side hooks of a process share."""

import asyncio
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

from slimecp.data.source import DataSource
from slimecp.data.tokenizer import load_processor
from slimecp.generation.evaluation import EvalSet, load_eval_set
from slimecp.generation.groups.stream import GroupStream
from slimecp.generation.groups.stream_buffer import BufferedStream
from slimecp.generation.samples.sampler import Sampler
from slimecp.sample import Group
from slimecp.tracking.samples_file import DroppedGroup

_stand_in: ContextVar[Any] = ContextVar("stand_in", default=None)


class SingletonMeta(type):
    """Calling the class again returns its first instance."""

    _instances: ClassVar[dict[type, Any]] = {}

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if type(stand_in := _stand_in.get()) is cls:
            return stand_in
        if cls not in cls._instances:
            cls._instances[cls] = super().__call__(*args, **kwargs)
        return cls._instances[cls]

    def clear_instance(cls) -> None:
        cls._instances.pop(cls, None)


class GenerateState(Sampler, metaclass=SingletonMeta):
    """The job's sampler, with its stream, its evaluation sets, and what slime's plugins expect to find here."""

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self.stream: GroupStream | None = None
        self.dropped: list[DroppedGroup] = []  # from the last batch, for the report
        # For a plugin's own rollout function; the built-in one keeps its tasks to itself.
        self.pendings: set[asyncio.Task[Group]] = set()
        self.submitted: WeakKeyDictionary[asyncio.Task[Group], Group] = WeakKeyDictionary()
        self.remaining_batch_size = 0
        self._dp_loads = Counter[int]()

    @classmethod
    def current(cls) -> Self | None:
        """For code that is not given `args`. None outside a job."""
        return _stand_in.get() or SingletonMeta._instances.get(cls)

    def twin(self, args: Namespace) -> Self:
        """Another instance, for other engines. It shares what this one has loaded."""
        twin = type.__call__(type(self), args)
        vars(twin).update({name: vars(self)[name] for name in vars(self).keys() & {"tokenizer", "eval_sets"}})
        return twin

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Makes this the instance that the present thread gets, and the tasks that it starts."""
        token = _stand_in.set(self)
        try:
            yield
        finally:
            _stand_in.reset(token)

    @cached_property
    def processor(self) -> Any:
        """None in a job without images."""
        args = self.args
        return self.image_format and load_processor(args.hf_checkpoint, trust_remote_code=args.trust_remote_code)

    @cached_property
    def eval_sets(self) -> list[EvalSet]:
        return [load_eval_set(self.args, dataset) for dataset in self.args.eval_datasets]

    def open_stream(self, args: Namespace, data_source: DataSource) -> GroupStream:
        """The job's one stream, which the first call makes."""
        if self.stream is None:
            kind = BufferedStream if args.custom_async_data_buffer_path else GroupStream
            self.stream = kind(args, self, data_source.get_samples)
        return self.stream

    def reset(self) -> None:
        self.aborted, self.pendings, self.remaining_batch_size = False, set(), 0

    def submit_generate_tasks(self, groups: list[Group]) -> None:
        for group in groups:
            task = asyncio.create_task(self.run_group(group, self.sampling_params))
            self.pendings.add(task)
            self.submitted[task] = group
        self.remaining_batch_size += len(groups)

    @contextmanager
    def dp_rank_context(self) -> Iterator[int]:
        """The data-parallel rank of an engine that the fewest callers hold."""
        rank = min(range(self.args.sglang_dp_size or 1), key=self._dp_loads.__getitem__)
        self._dp_loads[rank] += 1
        try:
            yield rank
        finally:
            self._dp_loads[rank] -= 1
