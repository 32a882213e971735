"""Generates and scores one sample, or one group, under the job's concurrency limit."""

import asyncio
import copy
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from slimecp.sample import Episode, Group, Sample, SampleStatus

_UNFINISHED = (SampleStatus.PENDING, SampleStatus.ABORTED)


@dataclass(frozen=True)
class SampleHooks:
    """Each also takes whether this is evaluation, and raises SampleError when it fails."""

    generate: Callable[[Sample, dict[str, Any], bool], Awaitable[Episode]]
    after_generate: Callable[[Sample, bool], Awaitable[Sample]]
    score: Callable[[Sample, bool], Awaitable[None]]  # these two set `reward`
    score_together: Callable[[list[Sample], bool], Awaitable[None]]


@dataclass
class Sampler:
    hooks: SampleHooks
    semaphore: asyncio.Semaphore
    score_by_group: bool = False
    mask_earlier_tokens: bool = False  # of a sample carried over from an earlier rollout
    sampling_seed: int | None = None
    aborted: bool = False  # the batch is full, so nothing more is started or scored

    async def run_group(
        self,
        group: Group,
        sampling_params: Mapping[str, Any],
        evaluation: bool = False,
        after_episode: Callable[[], None] = lambda: None,
    ) -> Group:
        async def run(member: int, episode: Episode) -> Episode:
            episode = await self.run_episode(episode, self._params_for(member, sampling_params), evaluation)
            after_episode()
            return episode

        group = await gather_or_cancel(run(member, episode) for member, episode in enumerate(group))
        if self.score_by_group and not self.aborted and (evaluation or not is_cut_short(group)):
            await self.hooks.score_together(list(flatten(group)), evaluation)
        return group

    async def run_episode(self, episode: Episode, sampling_params: dict[str, Any], evaluation: bool = False) -> Episode:
        """An episode that finished in an earlier rollout is not generated again."""
        carried = None
        if self.mask_earlier_tokens:
            carried = episode if isinstance(episode, Sample) and episode.response_length else None
            for sample in flatten([episode]):
                sample.loss_mask = [0] * sample.response_length if sample.response_length else sample.loss_mask
        if isinstance(episode, Sample) and _can_continue(episode):
            episode = await self._generate(episode, dict(sampling_params), evaluation)
        if carried and not self.aborted and not any(each.effective_response_length for each in flatten([episode])):
            # It has no token of these weights, so it would take a place in the batch and teach nothing.
            episode = await self._generate(without_response(carried), sampling_params, evaluation)
        if self.score_by_group or self.aborted:
            return episode
        if isinstance(episode, Sample):
            if _needs_reward(episode):
                await self.hooks.score(episode, evaluation)
        elif unscored := [sample for sample in episode if _needs_reward(sample)]:
            await self.hooks.score_together(unscored, evaluation)
        return episode

    def carry_over(self, given: Group, generated: Group) -> Group:
        """What a later rollout goes on from. A finished episode would have all its tokens masked, so it starts over."""
        if not self.mask_earlier_tokens:
            return generated
        return [
            without_response(first) if isinstance(first, Sample) and not _can_continue(episode) else episode
            for first, episode in zip(given, generated, strict=True)
        ]

    async def _generate(self, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Episode:
        sample.session_id = sample.session_id or str(uuid.uuid4())
        async with self.semaphore:
            if self.aborted:
                sample.status = SampleStatus.ABORTED
                return sample
            unstarted = without_response(sample)
            episode = await self.hooks.generate(sample, sampling_params, evaluation)
        if self.aborted and any(each.status is SampleStatus.ABORTED for each in flatten([episode])):
            # Siblings cannot be continued one by one, so their episode starts over if it is carried on.
            return episode if isinstance(episode, Sample) else unstarted
        if isinstance(episode, Sample):
            return await self.hooks.after_generate(episode, evaluation)
        return [await self.hooks.after_generate(sibling, evaluation) for sibling in episode]

    def _params_for(self, member: int, sampling_params: Mapping[str, Any]) -> dict[str, Any]:
        seed = {} if self.sampling_seed is None else {"sampling_seed": self.sampling_seed + member}
        return copy.deepcopy(dict(sampling_params)) | seed


def flatten(nested: Iterable[Any]) -> Iterator[Sample]:
    for item in nested:
        if isinstance(item, list | tuple):
            yield from flatten(item)
        else:
            yield item


async def gather_or_cancel[Result](coroutines: Iterable[Awaitable[Result]]) -> list[Result]:
    """Like asyncio.gather, but the first error cancels the others, so that no request is left running."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def is_cut_short(group: Group) -> bool:
    """Whether a sample was aborted and its generator gave it no reward, so that the group cannot be trained on."""
    return any(sample.status is SampleStatus.ABORTED and sample.reward is None for sample in flatten(group))


def _needs_reward(sample: Sample) -> bool:
    return sample.reward is None and sample.status is not SampleStatus.ABORTED


def _can_continue(episode: Episode) -> bool:
    return isinstance(episode, Sample) and episode.status in _UNFINISHED


def without_response(sample: Sample) -> Sample:
    return Sample(
        group_index=sample.group_index,
        index=sample.index,
        prompt=copy.copy(sample.prompt),
        label=sample.label,
        metadata=copy.copy(sample.metadata),
        generate_function_path=sample.generate_function_path,
        custom_rm_path=sample.custom_rm_path,
    )
