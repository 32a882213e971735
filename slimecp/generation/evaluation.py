"""Generates and scores every prompt of the evaluation sets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slimecp.data.prompt_stream import PromptStream
from slimecp.data.prompts import Prompt
from slimecp.errors import JobError
from slimecp.generation.groups.oversampling import tolerate_failure
from slimecp.generation.samples.sampler import Sampler, flatten, gather_or_cancel
from slimecp.sample import Group, Sample, SampleError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalSet:
    name: str
    prompts: Sequence[Prompt]
    samples_per_prompt: int
    sampling_params: Mapping[str, Any]
    metadata_overrides: Mapping[str, Any] = field(default_factory=dict)
    generate_function_path: str | None = None
    custom_rm_path: str | None = None


@dataclass(frozen=True)
class EvalOutcome:
    samples: list[Sample]  # all scored, in order
    failed_groups: int


async def evaluate(eval_set: EvalSet, sampler: Sampler, max_failed_share: float) -> EvalOutcome:
    failed = 0

    async def run(group: Group) -> list[Sample]:
        nonlocal failed
        try:
            return list(flatten(await sampler.run_group(group, eval_set.sampling_params, evaluation=True)))
        except SampleError as error:
            failed += 1
            tolerate_failure(error, failed, len(eval_set.prompts), max_failed_share)
            return []

    samples = list(flatten(await gather_or_cancel(run(group) for group in _groups(eval_set))))
    scored = [sample for sample in samples if sample.reward is not None]
    if not scored:
        raise JobError(f"no sample of the evaluation set {eval_set.name!r} was scored: all failed or were aborted")
    if len(scored) < len(samples):
        logger.warning("Left %d aborted samples out of the score of %s", len(samples) - len(scored), eval_set.name)
    return EvalOutcome(scored, failed)


def _groups(eval_set: EvalSet) -> list[Group]:
    stream = PromptStream(eval_set.prompts)
    groups: list[Group] = [[*stream.next_group(eval_set.samples_per_prompt)] for _ in eval_set.prompts]
    for sample in flatten(groups):
        sample.metadata.update(eval_set.metadata_overrides)
        sample.generate_function_path = eval_set.generate_function_path
        sample.custom_rm_path = eval_set.custom_rm_path
    return groups
