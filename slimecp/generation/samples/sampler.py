"""Generates and scores one sample, or one group, and checks what the user's code gives back at each step."""

import asyncio
import copy
import uuid
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from slimecp.data.settings import tokenizer_of
from slimecp.data.solved import SolvedPrompts
from slimecp.data.tokenizer import Tokenizer
from slimecp.generation.activity import Activity
from slimecp.generation.http import router_url
from slimecp.generation.ledger import keeping_ledger
from slimecp.generation.samples import generator
from slimecp.generation.samples.checks import SampleRules, check_fields
from slimecp.generation.samples.rewards import async_rm, batched_async_rm, reward_source
from slimecp.generation.watchdog import Engines
from slimecp.hooks.args import complete_args
from slimecp.hooks.loading import load_hook
from slimecp.hooks.stalls import StallWatch
from slimecp.hooks.step import Step
from slimecp.images import samples as images
from slimecp.images.decoding import off_the_loop
from slimecp.images.format import ImageFormat, job_format
from slimecp.sample import Episode, Group, Sample, SampleError, SampleStatus, flatten
from slimecp.system.event_loop import gather_or_cancel

_UNFINISHED = (SampleStatus.PENDING, SampleStatus.ABORTED)


class Sampler:
    """Whatever fails for a sample raises SampleError, which names the sample and the plugin."""

    def __init__(self, args: Namespace) -> None:
        self.args = complete_args(args)
        self.engines: Engines | None = None
        self.solved: SolvedPrompts | None = None  # the data source's, under --skip-solved-after
        self.activity = Activity()
        self.rollout_id: int | None = None
        self.aborted = False  # the batch is full, so nothing more is started or scored

    # These are made on first use, so a plugin's own test may set `args` until then.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.args)

    @cached_property
    def sampling_params(self) -> dict[str, Any]:
        return generator.rollout_sampling_params(self.args)

    @cached_property
    def semaphore(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.args.sglang_server_concurrency)

    @cached_property
    def image_format(self) -> ImageFormat | None:
        return job_format(self.args)

    @cached_property
    def _rules(self) -> SampleRules:
        return SampleRules(self.args)

    @cached_property
    def _stalls(self) -> StallWatch:
        return StallWatch(self.args.sample_timeout_secs)

    def connect(self, engines: Engines) -> None:
        self.engines, self.args.rollout_num_engines = engines, engines.engine_count
        self.activity.read_loads = engines.loads
        self.args.sglang_router_ip, self.args.sglang_router_port = engines.router_ip, engines.router_port
        self.semaphore = asyncio.Semaphore(self.args.sglang_server_concurrency * engines.engine_count)

    def abort_engines(self) -> None:
        """Blocks until they are idle."""
        if self.engines:
            self.engines.abort_all()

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
        if self.args.group_rm and not self.aborted and (evaluation or not is_cut_short(group)):
            await self._score_together(list(flatten(group)), evaluation)
        return group

    async def run_episode(self, episode: Episode, sampling_params: dict[str, Any], evaluation: bool = False) -> Episode:
        """An episode that finished in an earlier rollout is not generated again."""
        carried = None
        if self._masks_earlier_tokens:
            carried = episode if isinstance(episode, Sample) and episode.response_length else None
            for sample in flatten([episode]):
                sample.loss_mask = [0] * sample.response_length if sample.response_length else sample.loss_mask
        if isinstance(episode, Sample) and _can_continue(episode):
            episode = await self._generate(episode, dict(sampling_params), evaluation)
        if carried and not self.aborted and not any(each.effective_response_length for each in flatten([episode])):
            # It has no token of these weights, so it would take a place in the batch and teach nothing.
            episode = await self._generate(without_response(carried), sampling_params, evaluation)
        if self.args.group_rm or self.aborted:
            return episode
        if isinstance(episode, Sample):
            if _needs_reward(episode):
                await self._score(episode, evaluation)
        elif unscored := [sample for sample in episode if _needs_reward(sample)]:
            await self._score_together(unscored, evaluation)
        return episode

    def carry_over(self, given: Group, generated: Group) -> Group:
        """What a later rollout goes on from. A finished episode would have all its tokens masked, so it starts over."""
        if not self._masks_earlier_tokens:
            return generated
        return [
            without_response(first) if isinstance(first, Sample) and not _can_continue(episode) else episode
            for first, episode in zip(given, generated, strict=True)
        ]

    @property
    def _masks_earlier_tokens(self) -> bool:
        return self.args.partial_rollout and self.args.mask_offpolicy_in_partial_rollout

    def _params_for(self, member: int, sampling_params: Mapping[str, Any]) -> dict[str, Any]:
        params = copy.deepcopy(dict(sampling_params))
        if self.args.sglang_enable_deterministic_inference:
            params["sampling_seed"] = self.args.rollout_seed + member
        return params

    async def _generate(self, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Episode:
        sample.session_id, sample.engine_failed = sample.session_id or str(uuid.uuid4()), False
        async with self.semaphore:
            if self.aborted:
                sample.status = SampleStatus.ABORTED
                return sample
            unstarted, step = without_response(sample), self._generator(sample, sampling_params, evaluation)
            row_metadata = sample.metadata
            await self._decode_images(sample)
            with keeping_ledger(self._generate_url) as ledger:
                episode = await self._run(step, sample)
        samples = _adopt(episode, sample, row_metadata, step.culprit)
        samples[0].sampled_turns += ledger.turns
        samples[0].sampled_token_count += ledger.tokens
        if ledger.unanswered or any(each.engine_failed for each in samples):
            return self._cut_short(episode, unstarted, evaluation)
        for each in samples:
            if not (each.status is SampleStatus.ABORTED and self.aborted):  # else it may be continued later
                self._rules.check(each, step.culprit, evaluation)
                await self._settle_images(each, unstarted, step.culprit, evaluation)
        if self.aborted and any(each.status is SampleStatus.ABORTED for each in samples):
            # Siblings cannot be continued one by one, so their episode starts over if it is carried on.
            return episode if isinstance(episode, Sample) else unstarted
        hooked = [await self._through_hooks(each, step.culprit, evaluation) for each in samples]
        return hooked[0] if isinstance(episode, Sample) else hooked

    async def _decode_images(self, sample: Sample) -> None:
        if form := self.image_format:
            images.note_start(sample)
            if images.has_images(sample):
                try:
                    await off_the_loop(images.decode_ahead, sample, form)
                except ValueError as error:
                    raise SampleError("decoding", sample, str(error)) from None

    async def _settle_images(self, sample: Sample, unstarted: Sample, culprit: str, evaluation: bool) -> None:
        if (form := self.image_format) and sample.status is not SampleStatus.ABORTED:
            sample.multimodal_inputs = sample.multimodal_inputs or images.prompt_inputs(unstarted)  # a sibling
            try:
                await off_the_loop(images.settle_images, sample, form)
            except ValueError as error:
                if not evaluation:  # which needs no tokens
                    raise SampleError(culprit, sample, str(error)) from None

    def _cut_short(self, episode: Episode, unstarted: Sample, evaluation: bool) -> Sample:
        """Whatever the generator made of a request that went unanswered, the policy did not earn that reward."""
        if isinstance(episode, Sample) and episode.status is SampleStatus.ABORTED and not evaluation:
            episode.reward = None
            return episode  # which a later rollout may continue
        return unstarted if self.aborted else replace(unstarted, status=SampleStatus.ABORTED, engine_failed=True)

    @property
    def _generate_url(self) -> str | None:
        host, port = self.args.sglang_router_ip, self.args.sglang_router_port
        return router_url(host, port) if host and port else None

    def _generator(self, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Step:
        args = self.args
        if own := next((each.max_response_len for each in args.prompt_sets if each.name == sample.source), None):
            sampling_params["max_new_tokens"] = own
        if path := sample.generate_function_path or args.custom_generate_function_path:
            hook = load_hook("custom_generate_function_path", path)
            return hook.bind(args, sample, sampling_params, evaluation=evaluation)
        limit = args.eval_max_context_len if evaluation else args.rollout_max_context_len
        return Step(
            "generation",
            lambda: generator.generate(args, self.tokenizer, sample, sampling_params, limit, evaluation),
            may_take_long=True,
        )

    async def _through_hooks(self, sample: Sample, generator_name: str, evaluation: bool) -> Sample:
        for path in self.args.rollout_sample_hook_path or ():
            hook = load_hook("rollout_sample_hook_path", path)
            step = hook.bind(self.args, sample, rollout_id=self.rollout_id, evaluation=evaluation)
            result = await self._run(step, sample)
            if not isinstance(result, Sample | None):
                raise SampleError(step.culprit, sample, f"it returned {result!r:.60}, not a Sample or None")
            sample = result or sample
            self._rules.check(sample, step.culprit, evaluation)
        if not evaluation:
            self._rules.check_engine_records(sample, generator_name)
        return sample

    async def _score(self, sample: Sample, evaluation: bool) -> None:
        step = Step(reward_source(self.args, sample), partial(async_rm, self.args, sample))
        sample.reward = await self._run(step, sample)
        self._rules.check_scored(sample, step.culprit, evaluation)

    async def _score_together(self, samples: list[Sample], evaluation: bool) -> None:
        step = Step(reward_source(self.args, samples[0]), partial(batched_async_rm, self.args, samples))
        rewards = await self._run(step, samples[0])
        rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
        if not isinstance(rewards, list | tuple) or len(rewards) != len(samples):
            problem = f"it got {len(samples)} samples and must return as many rewards, not {rewards!r:.80}"
            raise SampleError(step.culprit, samples[0], problem)
        for sample, reward in zip(samples, rewards, strict=True):
            sample.reward = reward
            self._rules.check_scored(sample, step.culprit, evaluation)

    async def _run(self, step: Step, sample: Sample) -> Any:
        return await self._stalls.run(step.run(sample), step.culprit, sample, quiet=step.may_take_long)


def is_cut_short(group: Group) -> bool:
    """Whether a sample was aborted and its generator gave it no reward, so that the group cannot be trained on."""
    return any(sample.status is SampleStatus.ABORTED and sample.reward is None for sample in flatten(group))


def without_response(sample: Sample) -> Sample:
    return Sample(
        group_index=sample.group_index,
        index=sample.index,
        prompt=copy.copy(sample.prompt),
        label=sample.label,
        metadata=copy.copy(sample.metadata),
        generate_function_path=sample.generate_function_path,
        custom_rm_path=sample.custom_rm_path,
        source=sample.source,
        source_row=sample.source_row,
        multimodal_inputs=images.prompt_inputs(sample),
    )


def _adopt(episode: Any, source: Sample, row_metadata: Any, culprit: str) -> list[Sample]:
    """The samples that a generator returned, each with the group and the row of the sample that it was given."""
    samples = episode if isinstance(episode, list) else [episode]
    if not samples or not all(isinstance(each, Sample) for each in samples):
        raise SampleError(culprit, source, f"it returned {episode!r:.60}, not a Sample or a list of them")
    for each in samples:
        each.group_index = source.group_index if each.group_index is None else each.group_index
        each.index = source.index if each.index is None else each.index
        each.label = source.label if each.label is None else each.label
        each.prompt = source.prompt if isinstance(each.prompt, str) and not each.prompt else each.prompt
        each.custom_rm_path = each.custom_rm_path or source.custom_rm_path
        each.source, each.source_row = source.source, source.source_row
        check_fields(each, culprit)
        if row_metadata and each.metadata is not row_metadata:
            each.metadata = {**row_metadata, **each.metadata}
    if len({each.rollout_id for each in samples}) > 1:
        raise SampleError(culprit, source, "the samples of one call must share one rollout_id")
    for each in samples:
        if isinstance(episode, list) and each.rollout_id is None:
            each.rollout_id = source.index
    return samples


def _needs_reward(sample: Sample) -> bool:
    return sample.reward is None and sample.status is not SampleStatus.ABORTED


def _can_continue(episode: Episode) -> bool:
    return isinstance(episode, Sample) and episode.status in _UNFINISHED
