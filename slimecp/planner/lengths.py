"""How long a job's samples are expected to be, and how many of them a rollout starts and keeps."""

import math
import random
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import NormalDist, fmean

from slimecp.config import Config
from slimecp.planner.step_time import ASSUMED_BATCH, batch_is_given
from slimecp.planner.workload import ASSUMED_PROMPT, implied_context

# Assumed deviations of a length's logarithm.
BETWEEN_PROMPTS, WITHIN_GROUP = 0.6, 0.5
MOST_DRAWN = 2048  # samples that stand for a rollout of any size
_FAR_SCORE = 4.0  # beyond every sample that is drawn
_MOST_BEND = 8.0


@dataclass(frozen=True)
class Lengths:
    """In tokens. A response's length rises with a normal score, from `shortest` through `median` to `longest`."""

    source: str  # for the user
    median: float
    shortest: float
    longest: float
    low_score: float = _FAR_SCORE  # how far below 0 the shortest is reached
    high_score: float = _FAR_SCORE
    bend: float = 1.0  # 1 is log-normal. More lowers the mean
    prompt: float | None = None  # None leaves it to the flags
    observed: float = 0.0  # in a response, besides the sampled tokens: a tool's output
    dropped: float = 0.0  # the share of groups that the filter drops
    accept_length: float | None = None  # of a draft, where one was measured

    @classmethod
    def around(cls, median: int) -> "Lengths":
        reach = math.exp(_FAR_SCORE * math.hypot(BETWEEN_PROMPTS, WITHIN_GROUP))
        return cls("--median-response-len", median, median / reach, median * reach)

    def at(self, score: float) -> float:
        if score > 0:
            return self.median * (self.longest / self.median) ** (min(score / self.high_score, 1) ** self.bend)
        return self.median * (self.shortest / self.median) ** (min(-score / self.low_score, 1) ** (1 / self.bend))

    def with_mean(self, mean: float) -> "Lengths":
        low, high = 1 / _MOST_BEND, _MOST_BEND
        for _ in range(16):
            bent = replace(self, bend=math.sqrt(low * high))
            low, high = (bent.bend, high) if fmean(map(bent.at, _quantiles(512))) > mean else (low, bent.bend)
        return bent


@dataclass(frozen=True)
class Demand:
    """One rollout of a job."""

    lengths: Lengths
    kept: int  # groups
    started: int  # groups at a time
    group_size: int
    prompt: float
    limit: float  # of the sampled tokens

    @classmethod
    def of(cls, config: Config, lengths: Lengths) -> "Demand":
        rollout, context = config.rollout, implied_context(config).length
        kept, size = batch_shape(config)
        started = rollout.over_sampling_batch_size if "over_sampling_batch_size" in config.given else kept
        stated = rollout.rollout_max_prompt_len if "rollout_max_prompt_len" in config.given else None
        prompt = lengths.prompt or stated or min(ASSUMED_PROMPT, context / 4)
        prompt = min(prompt, max(context - lengths.median, context / 4))
        limit = max(min(rollout.rollout_max_response_len or context, context - prompt - lengths.observed), 1)
        return cls(lengths, kept, max(started, kept), size, prompt, limit)

    def groups(self, count: int, turn: int = 0) -> list[list[float]]:
        """The sampled tokens of each sample. Every turn has the same lengths, in other groups."""
        scores = _scores(count, min(self.group_size, MOST_DRAWN), turn)
        return [[min(max(self.lengths.at(score), 1), self.limit) for score in group] for group in scores]

    @cached_property
    def typical(self) -> list[list[float]]:
        return self.groups(max(MOST_DRAWN // self.group_size, 1))

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The mean of the sampled tokens, and of their square."""
        return _moments(self.typical)

    @cached_property
    def moments_of_first_done(self) -> tuple[float, float]:
        """The same of the groups that fill a batch, if the surplus is aborted."""
        share = min(self.kept / (1 - self.lengths.dropped) / self.started, 1)
        return _moments(sorted(self.typical, key=max)[: math.ceil(share * len(self.typical))])

    @cached_property
    def mean_slowest(self) -> float:
        """Of a group's samples."""
        return fmean(map(max, self.typical))

    @property
    def slowest(self) -> float:
        """Of a batch's samples."""
        return min(self.lengths.at(tail_score(0.5 / (self.kept * self.group_size))), self.limit)

    @property
    def running_response(self) -> float:
        """How far a running sample has got on average. Long ones run for longer, and so count for more."""
        mean, square = self.moments
        return self.lengths.observed + square / (2 * mean)


def batch_shape(config: Config) -> tuple[int, int]:
    """A rollout's groups, and the samples in each."""
    size = config.rollout.n_samples_per_prompt
    return config.rollout.rollout_batch_size if batch_is_given(config) else -(-ASSUMED_BATCH // size), size


def tail_score(share: float) -> float:
    """The positive score beyond which that share of the samples lies."""
    return NormalDist().inv_cdf(1 - min(max(share, 1e-6), 0.49))


def _moments(groups: list[list[float]]) -> tuple[float, float]:
    lengths = [length for group in groups for length in group]
    return fmean(lengths), fmean(length**2 for length in lengths)


@cache
def _quantiles(count: int) -> list[float]:
    normal = NormalDist()
    return [normal.inv_cdf((rank + 0.5) / count) for rank in range(count)]


@cache
def _scores(groups: int, size: int, seed: int) -> list[list[float]]:
    """Chance decides only their order, so that a small batch has the right median and tail too."""
    chance = random.Random(seed)
    prompts = [chance.gauss(0, BETWEEN_PROMPTS) for _ in range(groups)]
    drawn = [chance.gauss(prompt, WITHIN_GROUP) for prompt in prompts for _ in range(size)]
    for position, score in zip(sorted(range(len(drawn)), key=drawn.__getitem__), _quantiles(len(drawn)), strict=True):
        drawn[position] = score
    return [drawn[start : start + size] for start in range(0, len(drawn), size)]
