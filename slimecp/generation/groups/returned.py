"""Checks the samples of a whole rollout function, which pass through none of the checks of single steps."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from slimecp.generation.groups.judge import tolerate_failure
from slimecp.generation.samples.checks import SampleRules, check_fields
from slimecp.sample import Sample, SampleError


def without_bad_groups(args: Namespace, samples: list[Sample], culprit: str) -> tuple[list[Sample], int]:
    """The samples, and how many groups failed.

    Nothing can be generated in a failed group's place, so removed copies of sound samples keep the batch's size.
    """
    rules = None  # the conversion to sequences names a bad sample just as well, but cannot drop it
    if args.max_failed_group_share and not args.custom_convert_samples_to_train_data_path:
        rules = SampleRules(args, any_reward=args.loss_type != "policy_loss")
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position, sample in enumerate(samples):
        has_group = sample.group_index is not None and isinstance(sample.group_index, Hashable)
        groups[sample.group_index if has_group else ("run", position // args.n_samples_per_prompt)].append(position)
    failed, bad = 0, set()
    for positions in groups.values():
        try:
            for position in positions:
                _check(samples[position], culprit, rules)
        except SampleError as error:
            failed += 1
            if failed == len(groups):
                raise
            tolerate_failure(error, failed, len(groups), args.max_failed_group_share)
            bad.update(positions)
    sound = [sample for position, sample in enumerate(samples) if position not in bad]
    kept = [_stand_in(each, sound[i % len(sound)]) if i in bad else each for i, each in enumerate(samples)]
    return kept, failed


def _check(sample: Sample, culprit: str, rules: SampleRules | None) -> None:
    if rules is None:
        check_fields(sample, culprit)
    else:
        rules.check_scored(sample, culprit, evaluation=False)
        rules.check_engine_records(sample, culprit)


def _stand_in(bad: Sample, sound: Sample) -> Sample:
    group, episode = (value if isinstance(value, Hashable) else None for value in (bad.group_index, bad.rollout_id))
    return replace(sound, group_index=group, rollout_id=episode, remove_sample=True)
