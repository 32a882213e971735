"""What the rollout-side hooks of a process share."""

import asyncio
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from slimecp.data.settings import tokenizer_of
from slimecp.data.tokenizer import Tokenizer
from slimecp.generation import http
from slimecp.generation.evaluation import EvalSet
from slimecp.generation.groups.stream import GroupStream
from slimecp.generation.sample_hooks import SampleHookCalls
from slimecp.generation.samples import generator as router
from slimecp.generation.samples.sampler import Sampler
from slimecp.generation.settings import load_eval_sets, rollout_sampling_params
from slimecp.generation.watchdog import Engines
from slimecp.generation.window import Window
from slimecp.routed_experts import RoutingShape
from slimecp.sample import Group, Sample


class SingletonMeta(type):
    """Calling the class again returns its first instance."""

    _instances: ClassVar[dict[type, Any]] = {}

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in cls._instances:
            cls._instances[cls] = super().__call__(*args, **kwargs)
        return cls._instances[cls]

    def clear_instance(cls) -> None:
        cls._instances.pop(cls, None)


class GenerateState(metaclass=SingletonMeta):
    """Each part is built on first use, so a plugin's own test needs only the `args` of the parts that it touches."""

    processor = None  # only text is supported

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.engines: Engines | None = None
        self.stream: GroupStream | None = None
        # For a plugin's own rollout function; the built-in one keeps its tasks to itself.
        self.pendings: set[asyncio.Task[Group]] = set()
        self.submitted: WeakKeyDictionary[asyncio.Task[Group], Group] = WeakKeyDictionary()
        self.remaining_batch_size = 0
        self._dp_loads = Counter[int]()
        self._calls = SampleHookCalls(args, self.generate_through_router, is_aborting=lambda: self.aborted)

    def connect(self, engines: Engines) -> None:
        self.engines = engines
        self.args.sglang_router_ip, self.args.sglang_router_port = engines.router_ip, engines.router_port
        self.sampler.semaphore = asyncio.Semaphore(self.args.sglang_server_concurrency * engines.engine_count)
        url = router.Router(engines.router_ip, engines.router_port).generate_url
        tokens = getattr(engines, "window", None)
        http.policy.window = Window(tokens, url, lambda: self.tokenizer) if tokens else None

    def begin(self, rollout_id: int) -> None:
        self._calls.rollout_id = rollout_id
        self.aborted = False

    def reset(self) -> None:
        self.aborted, self.pendings, self.remaining_batch_size = False, set(), 0

    def submit_generate_tasks(self, groups: list[Group]) -> None:
        for group in groups:
            task = asyncio.create_task(self.sampler.run_group(group, self.sampling_params))
            self.pendings.add(task)
            self.submitted[task] = group
        self.remaining_batch_size += len(groups)

    @contextmanager
    def dp_rank_context(self) -> Iterator[int]:
        """The data-parallel rank of an engine that the fewest callers hold."""
        rank = min(range(getattr(self.args, "sglang_dp_size", None) or 1), key=self._dp_loads.__getitem__)
        self._dp_loads[rank] += 1
        try:
            yield rank
        finally:
            self._dp_loads[rank] -= 1

    @property
    def rollout_id(self) -> int | None:
        return self._calls.rollout_id

    def abort_engines(self) -> None:
        if self.engines:
            self.engines.abort_all()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.args)

    @cached_property
    def sampling_params(self) -> dict[str, Any]:
        return rollout_sampling_params(self.args)

    @cached_property
    def eval_sets(self) -> list[EvalSet]:
        return load_eval_sets(self.args)

    @cached_property
    def sampler(self) -> Sampler:
        args = self.args
        return Sampler(
            self._calls.checked.as_hooks(),
            asyncio.Semaphore(args.sglang_server_concurrency),
            score_by_group=args.group_rm,
            mask_earlier_tokens=args.partial_rollout and args.mask_offpolicy_in_partial_rollout,
            sampling_seed=args.rollout_seed if args.sglang_enable_deterministic_inference else None,
        )

    @property
    def semaphore(self) -> asyncio.Semaphore:
        return self.sampler.semaphore

    @property
    def aborted(self) -> bool:
        return "sampler" in vars(self) and self.sampler.aborted

    @aborted.setter
    def aborted(self, aborted: bool) -> None:
        if aborted or self.aborted:  # resetting must not build a sampler
            self.sampler.aborted = aborted

    async def generate_through_router(
        self,
        sample: Sample,
        sampling_params: dict[str, Any],
        max_context: int | None = None,
        evaluation: bool = False,
        send: router.Send | None = None,
    ) -> Sample:
        args = self.args
        by_session = getattr(args, "router_policy", None) == "consistent_hashing"
        replays = getattr(args, "use_rollout_routing_replay", False) and not evaluation
        routing = RoutingShape.of_args(args) if replays else None
        target = router.Router(args.sglang_router_ip, args.sglang_router_port, by_session, routing)
        return await router.generate(target, self.tokenizer, sample, sampling_params, max_context, send)
