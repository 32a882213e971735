"""Finds the groups in what a rollout function returned, and takes out those that cannot be trained on."""

from argparse import Namespace
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from itertools import count
from typing import Any

from slimecp.episodes import episode_positions, group_positions
from slimecp.errors import JobError
from slimecp.generation.groups.judge import tolerate_failure
from slimecp.generation.samples.checks import SampleRules, check_fields
from slimecp.sample import Sample, SampleError, flatten


def mark_groups(args: Namespace, nested: Any) -> None:
    """Each list within `nested` is a group whatever its `group_index`, as in slime, and each within that an episode.

    Samples may come in any nesting, though. A list of another size than a group's is no group if it holds a single
    episode or several prompts, and there `group_index` decides.
    """
    while _is_list(nested) and len(nested) == 1 and args.rollout_batch_size > 1:
        nested = nested[0]
    spare_ids = count(-1, -1)
    for number, members in enumerate(filter(_is_list, nested) if _is_list(nested) else ()):
        samples = list(flatten(members))
        is_one_prompt = all(sample.group_index == samples[0].group_index for sample in samples)
        if is_one_prompt and len(members) == args.n_samples_per_prompt:
            for siblings in (list(flatten(each)) for each in members if _is_list(each)):
                if len(siblings) > 1 and all(sample.rollout_id is None for sample in siblings):
                    shared = next(spare_ids)
                    for sample in siblings:
                        sample.rollout_id = shared
        episodes = len(episode_positions(samples))
        is_group = episodes == args.n_samples_per_prompt or (episodes > 1 and is_one_prompt)
        for sample in samples:
            sample.returned_group = number if is_group else None


def without_bad_groups(args: Namespace, samples: list[Sample], culprit: str) -> tuple[list[Sample], Counter[str]]:
    """For the user's function, whose samples may have passed no check. Also counts the drops, by their metric.

    Nothing can be generated in a dropped group's place, so removed copies of sound samples keep the batch's size.
    """
    can_replace = not args.custom_convert_samples_to_train_data_path
    rules = None  # the conversion to sequences names a bad sample just as well, but cannot drop it
    if args.max_failed_group_share and can_replace:
        rules = SampleRules(args, any_reward=args.loss_type != "policy_loss")
    groups = group_positions(samples, args.n_samples_per_prompt)
    drops, bad = Counter[str](), set[int]()
    for positions in groups:
        if can_replace and any(samples[position].engine_failed for position in positions):
            drops["rollout/aborted_groups"] += 1
            bad.update(positions)
            continue
        try:
            for position in positions:
                _check(samples[position], culprit, rules)
        except SampleError as error:
            drops["rollout/failed_groups"] += 1
            if drops.total() == len(groups):
                raise
            tolerate_failure(error, drops["rollout/failed_groups"], len(groups), args.max_failed_group_share)
            bad.update(positions)
    sound = [sample for position, sample in enumerate(samples) if position not in bad]
    if not sound:
        raise JobError(f"{culprit} gave nothing to train on: the engines left requests of its groups unanswered")
    kept = [_stand_in(each, sound[i % len(sound)]) if i in bad else each for i, each in enumerate(samples)]
    return kept, drops


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _check(sample: Sample, culprit: str, rules: SampleRules | None) -> None:
    if rules is None:
        check_fields(sample, culprit)
    else:
        rules.check_scored(sample, culprit, evaluation=False)
        rules.check_engine_records(sample, culprit)


def _stand_in(bad: Sample, sound: Sample) -> Sample:
    group, episode = (value if isinstance(value, Hashable) else None for value in (bad.group_index, bad.rollout_id))
    return replace(
        sound,
        group_index=group,
        rollout_id=episode,
        returned_group=bad.returned_group,
        remove_sample=True,
        sampled_turns=0,
        sampled_token_count=0,
    )
