"""How long engines take to fill a batch: simulated sample by sample, or as the steady state of a stream."""

import heapq
import math
from collections import deque
from dataclasses import dataclass
from itertools import count
from statistics import fmean

from slimecp.config import Config
from slimecp.config.engine_groups import policy_engine_count
from slimecp.planner.decoding import Decoder
from slimecp.planner.lengths import MOST_DRAWN, Demand

_RESERVE = 400  # tokens that SGLang comes to keep free for each running request, when it admits another
_CARRYING_ROLLOUTS = 3  # simulated under --partial-rollout, after the first, which is not typical
_LOOKS = 32  # at its queue in a mean response, by an engine that may be sent more groups


@dataclass(frozen=True)
class Generation:
    seconds: float  # of the engines' work for one batch
    running: float  # samples on an engine, as the mean over time
    slowest_sample: float = 0.0  # its seconds, in a stream


@dataclass(slots=True, eq=False)
class _Group:
    unfinished: list["_Sample"]


@dataclass(slots=True, eq=False)
class _Sample:
    group: _Group
    length: float
    done: float = 0.0  # when it last started or stopped


class _Engine:
    """It admits samples in order while its cache has room. When that is full, the newest is retracted."""

    def __init__(self, decoder: Decoder, demand: Demand, stride: float) -> None:
        self._decoder, self._stride, self._reserve = decoder, stride, min(_RESERVE, demand.limit / 10)
        self._shared = demand.prompt * decoder.shares_prompts
        self._own = demand.prompt - self._shared + demand.lengths.observed
        self.waiting: deque[_Sample] = deque()
        self.finished: list[_Sample] = []  # at `clock`
        self.clock = self.sample_seconds = self.sampled = 0.0
        self._position = 0.0  # tokens by which a sample would have grown, had it run all along
        self._running: dict[_Sample, float] = {}  # oldest first, each with the position at which it ends
        self._ends: list[tuple[float, int, _Sample]] = []
        self._members: dict[_Group, int] = {}
        self._tokens, self._order = 0.0, count()  # of the running samples, without what a group shares

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self._running or self.finished)

    def advance(self) -> None:
        """To the next end of a sample, or until the cache is full."""
        self._admit()
        running = len(self._running)
        while self._running.get(self._ends[0][2]) != self._ends[0][0]:  # it was retracted
            heapq.heappop(self._ends)
        to_end, to_full = self._ends[0][0] - self._position, self._free / running if running > 1 else math.inf
        tokens = max(min(to_end, to_full, self._stride), 0)
        context = self._tokens + running * (self._shared + tokens / 2)
        seconds = tokens * self._decoder.token_seconds(running, context)
        self.clock += seconds
        self.sample_seconds += seconds * running
        self._position += tokens
        self._tokens += tokens * running
        self.sampled += tokens * running
        if tokens >= to_end:
            self.finished.append(self._stop(heapq.heappop(self._ends)[2]))
        elif tokens >= to_full:
            self.waiting.appendleft(self._stop(next(reversed(self._running))))

    def abort(self) -> None:
        for sample in list(self._running):
            self._stop(sample)

    @property
    def _free(self) -> float:
        return self._decoder.cache_tokens - self._tokens - self._shared * len(self._members)

    def _admit(self) -> None:
        while self.waiting and len(self._running) < self._decoder.most_running:
            sample = self.waiting[0]
            new = self._own + sample.done + self._shared * (sample.group not in self._members)
            if self._running and new + self._reserve * (len(self._running) + 1) > self._free:
                return
            self.clock += self._decoder.prefill_seconds(new, self._shared * (sample.group in self._members))
            self._members[sample.group] = self._members.get(sample.group, 0) + 1
            self._tokens += self._own + sample.done
            end = self._running[self.waiting.popleft()] = self._position + sample.length - sample.done
            heapq.heappush(self._ends, (end, next(self._order), sample))

    def _stop(self, sample: _Sample) -> _Sample:
        sample.done = sample.length - (self._running.pop(sample) - self._position)
        self._tokens -= self._own + sample.done
        if others := self._members.pop(sample.group) - 1:
            self._members[sample.group] = others
        return sample


class _Batches:
    """Starts, drops and aborts groups as the built-in rollout function does."""

    def __init__(self, decoder: Decoder, demand: Demand, engines: int, share: float) -> None:
        self._decoder, self._demand, self._engines = decoder, demand, engines
        self._kept, self._started = (max(round(share * groups), 1) for groups in (demand.kept, demand.started))
        self._turns = count()
        self._carried: list[_Group] = []
        self._sampled = 0.0

    def fill(self) -> Generation:
        demand, dropped = self._demand, self._demand.lengths.dropped
        stride = demand.moments[0] / _LOOKS if dropped else math.inf
        engines = [_Engine(self._decoder, demand, stride) for _ in range(self._engines)]
        clocks: list[tuple[float, int]] = []  # of the busy engines
        open_groups: dict[_Group, None] = {}
        now, kept, ended, places, spread = 0.0, 0, 0, count(), count()
        while kept < self._kept:
            if kept + len(open_groups) < self._kept:
                idle = [index for index, engine in enumerate(engines) if not engine.is_busy]
                for group in self._next_groups():
                    open_groups[group], place = None, next(places)
                    for sample in group.unfinished:  # the router keeps a group together, unless engines would idle
                        chosen = next(spread) if self._started < len(engines) else place
                        engines[chosen % len(engines)].waiting.append(sample)
                for index in (index for index in idle if engines[index].is_busy):
                    engines[index].clock = now
                    heapq.heappush(clocks, (now, index))
            now, index = heapq.heappop(clocks)
            engine = engines[index]
            while engine.finished:
                sample = engine.finished.pop()
                sample.group.unfinished.remove(sample)
                if not sample.group.unfinished:
                    del open_groups[sample.group]
                    ended += 1
                    kept = ended - int(ended * dropped)
            if engine.is_busy:
                engine.advance()
                heapq.heappush(clocks, (engine.clock, index))
        for engine in engines:
            engine.abort()
        self._carried += open_groups
        self._sampled += sum(engine.sampled for engine in engines)
        running = fmean(engine.sample_seconds / max(engine.clock, now) for engine in engines)
        return Generation(now, running)

    def fill_with_carried(self) -> Generation:
        """In the long run no token is wasted, though a few rollouts may live on what earlier ones sampled."""
        self.fill()
        self._sampled, demand = 0.0, self._demand
        results = [self.fill() for _ in range(_CARRYING_ROLLOUTS)]
        needed = self._kept / (1 - demand.lengths.dropped) * demand.group_size * demand.moments[0]
        seconds = sum(each.seconds for each in results) * needed / max(self._sampled, 1)
        return Generation(seconds, fmean(each.running for each in results))

    def _next_groups(self) -> list[_Group]:
        groups, self._carried = self._carried[: self._started], self._carried[self._started :]
        if missing := self._started - len(groups):
            for lengths in self._demand.groups(missing, next(self._turns)):
                groups.append(group := _Group([]))
                group.unfinished += (_Sample(group, length) for length in lengths)
        return groups


def batch_generation(config: Config, decoder: Decoder, demand: Demand) -> Generation:
    """Of a large job, only some engines are simulated, and of a very long queue only the first part."""
    engines, samples = policy_engine_count(config), demand.started * demand.group_size
    most = MOST_DRAWN * (1 - demand.lengths.dropped)
    simulated = max(min(engines, samples, int(engines * most / samples)), 1)
    share = simulated / min(engines, samples)
    waves = max(share * samples / max(most, 4 * decoder.most_running), 1)
    batches = _Batches(decoder, demand, simulated, share / waves)
    carries = config.rollout.partial_rollout and not config.rollout.fully_async
    result = batches.fill_with_carried() if carries else batches.fill()
    return Generation(waves * result.seconds, result.running)


def stream_generation(config: Config, decoder: Decoder, demand: Demand) -> Generation:
    """No engine waits for the tail and no surplus is aborted, but each sync costs the running samples their caches."""
    rollout, engines, size = config.rollout, policy_engine_count(config), demand.group_size
    mean, grown, batch = demand.moments[0], demand.running_response, demand.kept * size
    given = "async_max_concurrent_samples" in config.given
    in_flight: float = (
        rollout.async_max_concurrent_samples if given else max(rollout.async_max_concurrent_samples, batch)
    )
    members = size * mean / demand.mean_slowest  # of an open group that still run
    if batches := batches_in_flight(config):
        in_flight = min(in_flight, batches * demand.kept * members)
    prompts = 1 / members if decoder.shares_prompts else 1
    held = decoder.cache_tokens / (prompts * demand.prompt + grown)
    running = max(min(in_flight / engines, decoder.most_running, held), 1)
    engines = min(engines, math.ceil(in_flight))

    token = decoder.token_seconds(running, running * (demand.prompt + grown))
    prompt = decoder.prefill_seconds(demand.prompt)
    each = mean * token / running + prompt / (size if decoder.shares_prompts else 1)
    each += decoder.prefill_seconds(demand.lengths.observed, demand.prompt + mean / 2)
    seconds = batch / (1 - demand.lengths.dropped) / engines * each
    if rollout.pause_generation_mode == "retract":
        again = running * (prompts * prompt + decoder.prefill_seconds(grown, demand.prompt))
        seconds += again / config.cluster.update_weights_interval
    return Generation(seconds, running, demand.slowest * token)


def batches_in_flight(config: Config) -> int | None:
    """Within which a stream must train on a group that starts now."""
    staleness = config.rollout.max_weight_staleness
    return None if staleness is None else (staleness + 1) * config.cluster.update_weights_interval
