"""Calls the generator, the sample hooks and the reward for one sample, and checks what each gives back."""

from argparse import Namespace
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from slimecp.generation.checks import SampleError, check_response, check_reward
from slimecp.generation.sampler import Episode
from slimecp.plugins.hooks import Hook, load_hook
from slimecp.plugins.rewards import async_rm, batched_async_rm, reward_source
from slimecp.sample import Sample, SampleStatus


@dataclass
class SampleHookCalls:
    args: Namespace
    built_in_generator: Callable[[Sample, dict[str, Any], int | None], Awaitable[Sample]]
    rollout_id: int | None = None

    async def generate(self, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Episode:
        args = self.args
        if path := sample.generate_function_path or args.custom_generate_function_path:
            hook = load_hook("custom_generate_function_path", path)
            episode = await hook.for_sample(sample, args, sample, sampling_params, evaluation=evaluation)
        else:
            hook = Hook("generation", self.built_in_generator)
            max_context = args.eval_max_context_len if evaluation else args.rollout_max_context_len
            episode = await hook.for_sample(sample, sample, sampling_params, max_context)
        for each in _adopt(episode, sample, hook.name):
            self._check(each, hook.name, evaluation)
        return episode

    async def after_generate(self, sample: Sample, evaluation: bool) -> Sample:
        for path in self.args.rollout_sample_hook_path or ():
            hook = load_hook("rollout_sample_hook_path", path)
            result = await hook.for_sample(sample, self.args, sample, rollout_id=self.rollout_id, evaluation=evaluation)
            if not isinstance(result, Sample | None):
                raise SampleError(hook.name, sample, f"it returned {result!r:.60}, not a Sample or None")
            sample = result or sample
            self._check(sample, hook.name, evaluation)
        return sample

    async def score(self, sample: Sample, evaluation: bool) -> None:
        hook = Hook(reward_source(self.args, sample), async_rm)
        sample.reward = await hook.for_sample(sample, self.args, sample)
        self._check_reward(sample, hook.name, evaluation)

    async def score_together(self, samples: list[Sample], evaluation: bool) -> None:
        hook = Hook(reward_source(self.args, samples[0]), batched_async_rm)
        rewards = await hook.for_sample(samples[0], self.args, samples)
        rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
        if not isinstance(rewards, list | tuple) or len(rewards) != len(samples):
            problem = f"it got {len(samples)} samples and must return as many rewards, not {rewards!r:.80}"
            raise SampleError(hook.name, samples[0], problem)
        for sample, reward in zip(samples, rewards, strict=True):
            sample.reward = reward
            self._check_reward(sample, hook.name, evaluation)

    def _check(self, sample: Sample, culprit: str, evaluation: bool) -> None:
        if sample.status is SampleStatus.ABORTED:
            return
        if not evaluation:
            check_response(sample, culprit)
        if sample.reward is not None and not self.args.group_rm:
            self._check_reward(sample, culprit, evaluation)

    def _check_reward(self, sample: Sample, culprit: str, evaluation: bool) -> None:
        if evaluation:
            check_reward(sample, "--eval-reward-key", self.args.eval_reward_key, culprit)
        elif not has_own_reward_format(self.args):
            check_reward(sample, "--reward-key", self.args.reward_key, culprit)


def has_own_reward_format(args: Namespace) -> bool:
    """Whether a later hook turns rewards into numbers, so that until then they may be anything."""
    return bool(args.custom_reward_post_process_path or args.custom_convert_samples_to_train_data_path)


def _adopt(episode: Any, source: Sample, culprit: str) -> list[Sample]:
    """The samples that a generator returned, each tied to the group of the sample that it was given."""
    samples = episode if isinstance(episode, list) else [episode]
    if not samples or not all(isinstance(each, Sample) for each in samples):
        raise SampleError(culprit, source, f"it returned {episode!r:.60}, not a Sample or a list of them")
    if len({each.rollout_id for each in samples}) > 1:
        raise SampleError(culprit, source, "the samples of one call must share one rollout_id")
    for each in samples:
        if not isinstance(each.status, SampleStatus):
            raise SampleError(culprit, source, f"status is {each.status!r}, not a Sample.Status")
        each.group_index = source.group_index if each.group_index is None else each.group_index
        each.index = source.index if each.index is None else each.index
        if isinstance(episode, list) and each.rollout_id is None:
            each.rollout_id = source.index
    return samples
