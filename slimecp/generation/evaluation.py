"""Generates and scores every prompt of the evaluation sets."""

import logging
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slimecp.config import EvalDataset
from slimecp.config.sections.distillation import TASK_REWARD, TEACHER_REWARD
from slimecp.data.prompt_stream import PromptStream
from slimecp.data.prompts import Prompt, PromptFile, load_prompts
from slimecp.data.settings import tokenizer_of
from slimecp.errors import JobError
from slimecp.generation.groups.judge import tolerate_failure
from slimecp.generation.samples.generator import rollout_sampling_params
from slimecp.generation.samples.sampler import Sampler
from slimecp.images.format import job_sizes
from slimecp.images.samples import forget_pixels
from slimecp.sample import Group, Sample, SampleError, flatten
from slimecp.system.event_loop import gather_or_cancel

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


def load_eval_set(args: Namespace, dataset: EvalDataset) -> EvalSet:
    file = PromptFile(
        flag=f"evaluation set {dataset.name!r}",
        path=dataset.path,
        input_key=dataset.input_key,
        label_key=dataset.label_key,
        metadata_key=dataset.metadata_key,
        tool_key=dataset.tool_key,
        apply_chat_template=dataset.apply_chat_template,
        template_kwargs=dataset.apply_chat_template_kwargs,
        max_tokens=args.eval_max_prompt_len,
        image_sizes=job_sizes(args),
        multimodal_keys=dataset.multimodal_keys,
    )
    own_params = {
        "temperature": dataset.temperature,
        "top_p": dataset.top_p,
        "top_k": dataset.top_k,
        "max_new_tokens": dataset.max_response_len,
        "stop": list(dataset.stop) if dataset.stop else None,
        "stop_token_ids": list(dataset.stop_token_ids) if dataset.stop_token_ids else None,
    }
    optional_params = {"min_new_tokens": dataset.min_new_tokens, "repetition_penalty": dataset.repetition_penalty}
    own_params |= {name: value for name, value in optional_params.items() if value is not None}
    return EvalSet(
        name=dataset.name,
        prompts=load_prompts(file, lambda: tokenizer_of(args)),
        samples_per_prompt=dataset.n_samples_per_eval_prompt,
        sampling_params=rollout_sampling_params(args) | own_params,
        metadata_overrides=({"rm_type": dataset.rm_type} if dataset.rm_type else {}) | dataset.metadata_overrides,
        generate_function_path=dataset.custom_generate_function_path,
        # A teacher's reply is no score.
        custom_rm_path=dataset.custom_rm_path or (TASK_REWARD if args.custom_rm_path in TEACHER_REWARD else None),
    )


async def evaluate(eval_set: EvalSet, sampler: Sampler, max_failed_share: float) -> EvalOutcome:
    failed = ended = 0
    sampler.activity.note_groups(0, len(eval_set.prompts), eval_set=eval_set.name)

    async def run(group: Group) -> Group:
        nonlocal failed, ended
        try:
            group = await sampler.run_group(group, eval_set.sampling_params, evaluation=True)
            return group
        except SampleError as error:
            failed += 1
            tolerate_failure(error, failed, len(eval_set.prompts), max_failed_share)
            return []
        finally:
            ended += 1
            for sample in flatten(group):
                forget_pixels(sample)
            sampler.activity.note_groups(ended, len(eval_set.prompts), eval_set=eval_set.name)

    groups = await gather_or_cancel(run(group) for group in _groups(eval_set))
    episodes = [list(flatten([episode])) for group in groups for episode in group]
    scored = [each for each in episodes if not any(sample.reward is None or sample.engine_failed for sample in each)]
    if not scored:
        raise JobError(f"no sample of the evaluation set {eval_set.name!r} was scored: all failed or were aborted")
    if len(scored) < len(episodes):
        logger.warning("Left %d aborted samples out of the score of %s", len(episodes) - len(scored), eval_set.name)
    return EvalOutcome(list(flatten(scored)), failed)


def _groups(eval_set: EvalSet) -> list[Group]:
    stream = PromptStream(eval_set.prompts)
    groups: list[Group] = [[*stream.next_group(eval_set.samples_per_prompt)] for _ in eval_set.prompts]
    for sample in flatten(groups):
        sample.metadata.update(eval_set.metadata_overrides)
        sample.generate_function_path = eval_set.generate_function_path
        sample.custom_rm_path = eval_set.custom_rm_path
    return groups
