"""Checks the samples of a whole rollout function, which pass through none of the checks of single steps."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from slimecp.generation.groups.oversampling import tolerate_failure
from slimecp.generation.samples.checks import SampleRules, check_fields
from slimecp.sample import Sample, SampleError


def without_bad_groups(
    samples: list[Sample], culprit: str, rules: SampleRules | None, group_size: int, max_failed_share: float
) -> tuple[list[Sample], int]:
    """The samples, and how many groups failed. Without `rules`, only the types of the fields are checked.

    Nothing can be generated in a failed group's place, so removed copies of sound samples keep the batch's size.
    """
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position, sample in enumerate(samples):
        has_group = sample.group_index is not None and isinstance(sample.group_index, Hashable)
        groups[sample.group_index if has_group else ("run", position // group_size)].append(position)
    failed, bad = 0, set()
    for positions in groups.values():
        try:
            for position in positions:
                _check(samples[position], culprit, rules)
        except SampleError as error:
            failed += 1
            if failed == len(groups):
                raise
            tolerate_failure(error, failed, len(groups), max_failed_share)
            bad.update(positions)
    sound = [sample for position, sample in enumerate(samples) if position not in bad]
    kept = [_stand_in(each, sound[i % len(sound)]) if i in bad else each for i, each in enumerate(samples)]
    return kept, failed


def _check(sample: Sample, culprit: str, rules: SampleRules | None) -> None:
    if rules is None:
        check_fields(sample, culprit)
    else:
        rules.check_scored(sample, culprit, evaluation=False)
        rules.check_log_probs(sample, culprit)


def _stand_in(bad: Sample, sound: Sample) -> Sample:
    group, episode = (value if isinstance(value, Hashable) else None for value in (bad.group_index, bad.rollout_id))
    return replace(sound, group_index=group, rollout_id=episode, remove_sample=True)
