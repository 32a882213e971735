"""Decides what becomes of each group that has ended, in a single batch and in a stream alike."""

import enum
import logging
import statistics
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, field, replace

from slimecp.data.solved import SolvedPrompts
from slimecp.episodes import common_value
from slimecp.errors import JobError
from slimecp.generation.metrics import Metrics, reward_value
from slimecp.generation.samples.sampler import is_cut_short
from slimecp.hooks.loading import configured_hook
from slimecp.hooks.stacks import describe_exception
from slimecp.packing.fields import is_finite_number
from slimecp.sample import Group, SampleError, flatten
from slimecp.tracking.samples_file import DroppedGroup

logger = logging.getLogger(__name__)

_MOST_DROPS_SHOWN = 3


@dataclass
class DynamicFilterOutput:
    keep: bool
    reason: str | None = None
    keep_when_insufficient: bool = False


class Verdict(enum.Enum):
    KEPT = enum.auto()
    FILTERED = enum.auto()
    ABORTED = enum.auto()  # a sample came back aborted and unscored although the batch was not full
    FAILED = enum.auto()  # a plugin raised, or gave something that cannot be trained on


@dataclass
class Batch:
    kept: list[Group] = field(default_factory=list)
    judged: list[Group] = field(default_factory=list)  # dropped ones too, if a hook wants them: they can hold gigabytes
    leftover: list[Group] = field(default_factory=list)  # unfinished, or finished after the batch was full
    filter_drops: Counter[str] = field(default_factory=Counter)
    dropped: list[DroppedGroup] = field(default_factory=list)  # the first for each reason
    spared: int = 0  # of those drops, the ones that the filter would have kept for want of others
    failed: int = 0
    aborted: int = 0
    unfiltered_rewards: list[float] = field(default_factory=list)

    def sort(self) -> None:
        for groups in (self.kept, self.judged, self.leftover):
            groups.sort(key=lambda group: next(flatten(group)).index or 0)

    def metrics(self) -> Metrics:
        counts = {f"rollout/dynamic_filter/drop_{reason}": count for reason, count in self.filter_drops.items()}
        counts |= {"rollout/failed_groups": self.failed, "rollout/aborted_groups": self.aborted}
        metrics: Metrics = {name: count for name, count in counts.items() if count}
        if self.unfiltered_rewards:
            metrics["rollout/raw_reward_unfiltered"] = statistics.fmean(self.unfiltered_rewards)
        return metrics

    def drops_so_far(self) -> str:
        """For the progress line."""
        return f" (dropped {self.describe_drops()})" if self.filter_drops or self.failed or self.aborted else ""

    def describe_drops(self) -> str:
        counts = self.filter_drops + Counter(failed=self.failed, aborted=self.aborted)
        return ", ".join(f"{reason}: {count}" for reason, count in counts.most_common()) or "none"


class Judge:
    """It counts the drops in `batch`. The caller stores the groups that are kept."""

    def __init__(self, args: Namespace, solved: SolvedPrompts | None) -> None:
        self.batch, self._solved = Batch(), solved
        self._args = args
        self._filter = configured_hook(args, "dynamic_sampling_filter_path")
        self._drops_in_a_row = 0

    def verdict(self, ended: Group | SampleError, started: int, is_needed: bool) -> Verdict:
        """`started` counts this batch's groups so far, and `is_needed` says that no surplus can replace this one."""
        try:
            verdict = self._failed(ended, started) if isinstance(ended, SampleError) else self._ask(ended, is_needed)
        except SampleError as error:
            verdict = self._failed(error, started)
        self._drops_in_a_row = 0 if verdict is Verdict.KEPT else self._drops_in_a_row + 1
        return verdict

    def check_progress(self, kept: int) -> None:
        args = self._args
        if self._drops_in_a_row >= args.max_sampling_rounds * args.over_sampling_batch_size:
            raise JobError(
                f"the batch cannot be filled: the last {self._drops_in_a_row} groups were all dropped "
                f"({args.max_sampling_rounds} rounds, the limit of --max-sampling-rounds), with {kept} of "
                f"{args.rollout_batch_size} kept. Drops by reason: {self.batch.describe_drops()}"
            )

    def _failed(self, error: SampleError, started: int) -> Verdict:
        self.batch.failed += 1
        tolerate_failure(error, self.batch.failed, started, self._args.max_failed_group_share)
        return Verdict.FAILED

    def _ask(self, group: Group, is_needed: bool) -> Verdict:
        batch = self.batch
        if is_cut_short(group):
            batch.aborted += 1
            return Verdict.ABORTED
        if self._solved:
            self._solved.note(group)
        rewards_before = len(batch.unfiltered_rewards)
        answer = self._filters_answer(group)
        if self._args.rollout_all_samples_process_path:
            batch.judged.append(group)
        if answer.keep or (answer.keep_when_insufficient and is_needed):
            return Verdict.KEPT
        batch.spared += answer.keep_when_insufficient
        reason = answer.reason or "unspecified"
        if reason not in batch.filter_drops and len(batch.dropped) < _MOST_DROPS_SHOWN:
            example = replace(next(flatten(group)), rollout_routed_experts=None)
            batch.dropped.append(DroppedGroup(str(reason), batch.unfiltered_rewards[rewards_before:], example))
        batch.filter_drops[reason] += 1
        return Verdict.FILTERED

    def _filters_answer(self, group: Group) -> DynamicFilterOutput:
        if self._filter is None:
            return DynamicFilterOutput(keep=True)
        key = self._args.reward_key
        for episode in group:
            rewards = [sample.metadata.get("raw_reward", reward_value(sample, key)) for sample in flatten([episode])]
            if rewards and all(map(is_finite_number, rewards)):
                self.batch.unfiltered_rewards.append(common_value(list(map(float, rewards))))
        try:
            answer = self._filter.function(self._args, group)
            return answer if isinstance(answer, DynamicFilterOutput) else DynamicFilterOutput(keep=bool(answer))
        except (Exception, SystemExit) as error:
            raise SampleError(self._filter.name, next(flatten(group)), describe_exception(error)) from error


def tolerate_failure(error: SampleError, failed: int, started: int, max_share: float) -> None:
    """Logs the error of a dropped group, or raises once more than the allowed share has failed."""
    if failed > max_share * started:
        raise JobError(
            f"{error}\n{failed} of {started} groups failed, and --max-failed-group-share is {max_share:g}"
        ) from error
    logger.warning("Dropped a group: %s", error)
