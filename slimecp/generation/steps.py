"""Runs the steps of one sample (generator, sample hooks, reward), and checks what each gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from slimecp.generation.samples.checks import SampleRules, check_fields
from slimecp.generation.samples.sampler import SampleHooks
from slimecp.hooks.stalls import StallWatch
from slimecp.hooks.step import Step
from slimecp.sample import Episode, Sample, SampleError, SampleStatus


class Steps(Protocol):
    """Chooses the code to run, which may differ from sample to sample."""

    def generator(self, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Step: ...
    def sample_hooks(self, evaluation: bool) -> Sequence[Callable[[Sample], Step]]: ...
    def reward(self, sample: Sample) -> Step: ...
    def joint_reward(self, samples: list[Sample]) -> Step: ...


@dataclass(frozen=True)
class CheckedSteps:
    steps: Steps
    rules: SampleRules
    stalls: StallWatch = field(default_factory=StallWatch)
    is_aborting: Callable[[], bool] = lambda: False

    def as_hooks(self) -> SampleHooks:
        return SampleHooks(self.generate, self.after_generate, self.score, self.score_together)

    async def generate(self, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Episode:
        step = self.steps.generator(sample, sampling_params, evaluation)
        episode = await self._run(step, sample)
        for each in _adopt(episode, sample, step.culprit):
            if not (each.status is SampleStatus.ABORTED and self.is_aborting()):  # else it may be continued later
                self.rules.check(each, step.culprit, evaluation)
        return episode

    async def after_generate(self, sample: Sample, evaluation: bool) -> Sample:
        for bind in self.steps.sample_hooks(evaluation):
            step = bind(sample)
            result = await self._run(step, sample)
            if not isinstance(result, Sample | None):
                raise SampleError(step.culprit, sample, f"it returned {result!r:.60}, not a Sample or None")
            sample = result or sample
            self.rules.check(sample, step.culprit, evaluation)
        if not evaluation:
            self.rules.check_log_probs(sample, self.steps.generator(sample, {}, evaluation).culprit)
        return sample

    async def score(self, sample: Sample, evaluation: bool) -> None:
        step = self.steps.reward(sample)
        sample.reward = await self._run(step, sample)
        self.rules.check_scored(sample, step.culprit, evaluation)

    async def score_together(self, samples: list[Sample], evaluation: bool) -> None:
        step = self.steps.joint_reward(samples)
        rewards = await self._run(step, samples[0])
        rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
        if not isinstance(rewards, list | tuple) or len(rewards) != len(samples):
            problem = f"it got {len(samples)} samples and must return as many rewards, not {rewards!r:.80}"
            raise SampleError(step.culprit, samples[0], problem)
        for sample, reward in zip(samples, rewards, strict=True):
            sample.reward = reward
            self.rules.check_scored(sample, step.culprit, evaluation)

    async def _run(self, step: Step, sample: Sample) -> Any:
        return await self.stalls.run(step.run(sample), step.culprit, sample, quiet=step.may_take_long)


def _adopt(episode: Any, source: Sample, culprit: str) -> list[Sample]:
    """The samples that a generator returned, each tied to the group of the sample that it was given."""
    samples = episode if isinstance(episode, list) else [episode]
    if not samples or not all(isinstance(each, Sample) for each in samples):
        raise SampleError(culprit, source, f"it returned {episode!r:.60}, not a Sample or a list of them")
    for each in samples:
        each.group_index = source.group_index if each.group_index is None else each.group_index
        each.index = source.index if each.index is None else each.index
        check_fields(each, culprit)
    if len({each.rollout_id for each in samples}) > 1:
        raise SampleError(culprit, source, "the samples of one call must share one rollout_id")
    for each in samples:
        if isinstance(episode, list) and each.rollout_id is None:
            each.rollout_id = source.index
    return samples
