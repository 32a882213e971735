"""Chooses the generator, the sample hooks and the reward of a sample, and binds slime's arguments to them."""

from argparse import Namespace
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from slimecp.generation.samples.checks import SampleRules
from slimecp.generation.samples.rewards import async_rm, batched_async_rm, reward_source
from slimecp.generation.steps import CheckedSteps
from slimecp.hooks.loading import load_hook
from slimecp.hooks.stalls import StallWatch
from slimecp.hooks.step import Step
from slimecp.routed_experts import RoutingShape
from slimecp.sample import Episode, Sample


@dataclass
class SampleHookCalls:
    """The `Steps` that the flags and the sample's own settings name."""

    args: Namespace
    built_in_generator: Callable[..., Awaitable[Sample]]  # takes the sample, its parameters and the context limit
    rollout_id: int | None = None
    is_aborting: Callable[[], bool] = lambda: False

    def generator(self, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Step:
        args = self.args
        if path := sample.generate_function_path or args.custom_generate_function_path:
            hook = load_hook("custom_generate_function_path", path)
            return hook.bind(args, sample, sampling_params, evaluation=evaluation)
        max_context = args.eval_max_context_len if evaluation else args.rollout_max_context_len
        call = partial(self.built_in_generator, sample, sampling_params, max_context)
        if evaluation and getattr(args, "use_rollout_routing_replay", False):
            call = partial(call, evaluation=True)  # which needs no routed experts
        return Step("generation", call, may_take_long=True)

    def sample_hooks(self, evaluation: bool) -> list[Callable[[Sample], Step]]:
        hooks = (load_hook("rollout_sample_hook_path", path) for path in self.args.rollout_sample_hook_path or ())
        return [partial(hook.bind, self.args, rollout_id=self.rollout_id, evaluation=evaluation) for hook in hooks]

    def reward(self, sample: Sample) -> Step:
        return Step(reward_source(self.args, sample), partial(async_rm, self.args, sample))

    def joint_reward(self, samples: list[Sample]) -> Step:
        return Step(reward_source(self.args, samples[0]), partial(batched_async_rm, self.args, samples))

    @cached_property
    def checked(self) -> CheckedSteps:
        stalls = StallWatch(getattr(self.args, "sample_timeout_secs", None))
        return CheckedSteps(self, sample_rules(self.args), stalls, self.is_aborting)

    # The released way to reach `checked`.

    async def generate(self, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Episode:
        return await self.checked.generate(sample, sampling_params, evaluation)

    async def after_generate(self, sample: Sample, evaluation: bool) -> Sample:
        return await self.checked.after_generate(sample, evaluation)

    async def score(self, sample: Sample, evaluation: bool) -> None:
        await self.checked.score(sample, evaluation)

    async def score_together(self, samples: list[Sample], evaluation: bool) -> None:
        await self.checked.score_together(samples, evaluation)


def sample_rules(args: Namespace) -> SampleRules:
    """A plugin's own test may leave out of `args` what it does not use."""
    setting = vars(args).get
    reshaped = setting("custom_convert_samples_to_train_data_path")
    corrects = setting("use_tis") or setting("use_rollout_logprobs")
    final = not (reshaped or setting("rollout_sample_filter_path"))  # no later hook may fill in or remove a sample
    return SampleRules(
        reward_key=setting("reward_key"),
        eval_reward_key=setting("eval_reward_key"),
        any_reward=has_own_reward_format(args),
        scored_by_group=bool(setting("group_rm")),
        vocab_size=None if reshaped else setting("vocab_size"),
        needs_log_probs=bool(corrects and final),
        routing=RoutingShape.of_args(args) if setting("use_rollout_routing_replay") and final else None,
    )


def has_own_reward_format(args: Namespace) -> bool:
    """Whether a later hook turns rewards into numbers, so that until then they may be anything."""
    keys = "custom_reward_post_process_path", "custom_convert_samples_to_train_data_path"
    return any(getattr(args, key, None) for key in keys)
