"""Finds, before any worker starts, what would make the built-in rollout fail on its first sample."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec

from slimecp.config import Config
from slimecp.config.passthrough import passthrough_attributes
from slimecp.config.sections.distillation import TASK_REWARD
from slimecp.config.sections.generation import BUILT_IN_ROLLOUT
from slimecp.data.prompts import Prompt
from slimecp.data.settings import tokenizer_of
from slimecp.engine import plugin_attributes
from slimecp.errors import UsageError
from slimecp.generation.evaluation import EvalSet
from slimecp.generation.groups.filters import check_reward_nonzero_std
from slimecp.generation.samples.checks import has_own_reward_format
from slimecp.generation.samples.rewards import check_label, grader_name, rm_type_of
from slimecp.generation.window import Window
from slimecp.hooks.args import flat_args
from slimecp.hooks.loading import check_hooks, configured_hook, load_hook
from slimecp.planner.engine_changes import are_familiar

logger = logging.getLogger(__name__)


def check_training_flags(args: Namespace) -> None:
    _check_grader_name(args)
    _check_filter(args)


def check_plan_flags(config: Config) -> None:
    """What a job checks as it starts, without opening its files or importing the user's code."""
    args = flat_args(config)
    if args.rollout_function_path == BUILT_IN_ROLLOUT and not args.load_debug_rollout_data:
        _check_grader_name(args)
        if (args.dynamic_sampling_filter_path or "").startswith("slime."):
            _check_filter(args)
    passed = passthrough_attributes(config.engine.server_args + config.engine.router_args)
    # SGLang's parser takes seconds to import, so it is spared what the planner would itself suggest.
    if not are_familiar(config, passed) and not args.debug_train_only and find_spec("sglang"):
        plugin_attributes(config)


def check_plugins_and_engines(config: Config) -> None:
    """The slow part of a job's checks: it runs the top level of the user's modules, and imports SGLang."""
    args = flat_args(config)
    check_hooks(args)
    if args.rollout_function_path == BUILT_IN_ROLLOUT and not args.load_debug_rollout_data:
        _check_filter(args)
    if not args.debug_train_only:
        plugin_attributes(config)


def _check_grader_name(args: Namespace) -> None:
    if args.rm_type and not args.custom_rm_path:
        grader_name(args.rm_type.strip())


def _check_filter(args: Namespace) -> None:
    dynamic_filter = configured_hook(args, "dynamic_sampling_filter_path")
    one_reward_per_group = args.n_samples_per_prompt == 1 and not args.custom_generate_function_path
    if dynamic_filter and dynamic_filter.function is check_reward_nonzero_std and one_reward_per_group:
        raise UsageError(f"{dynamic_filter.name} would drop every group, because --n-samples-per-prompt is 1")


def check_training_prompts(args: Namespace, prompts: Sequence[Prompt]) -> None:
    source = f"--prompt-data {args.prompt_data}"
    if args.custom_generate_function_path:  # it may render prompts and set rewards in its own way
        _warn_of_labels(args, prompts, source)
        return
    _check_text(prompts, source)
    if not (args.custom_rm_path or args.rollout_sample_hook_path):
        reads_dicts = bool(args.reward_key) or has_own_reward_format(args)
        _check_graders(args, prompts, source, None, reads_dicts)


def check_eval_set(args: Namespace, eval_set: EvalSet) -> None:
    source = f"evaluation set {eval_set.name!r}"
    if eval_set.custom_rm_path:
        load_hook("custom_rm_path", eval_set.custom_rm_path)
    if path := eval_set.generate_function_path or args.custom_generate_function_path:
        load_hook("custom_generate_function_path", path)
        return
    if eval_set.sampling_params["max_new_tokens"] is None:
        raise UsageError(f"{source} needs --eval-max-response-len")
    _check_text(eval_set.prompts, source)
    scorer = eval_set.custom_rm_path or args.custom_rm_path
    if (not scorer or scorer == TASK_REWARD) and not args.rollout_sample_hook_path:
        rm_type = eval_set.metadata_overrides.get("rm_type")
        _check_graders(args, eval_set.prompts, source, rm_type, bool(args.eval_reward_key))


def check_training_window(args: Namespace, prompts: Sequence[Prompt], window: Window) -> None:
    """Not under the user's generator, which may send part of a prompt."""
    if not args.custom_generate_function_path and (args.rollout_max_prompt_len or window.tokens) >= window.tokens:
        window.check_prompts(prompts, f"--prompt-data {args.prompt_data}", "--rollout-max-prompt-len")


def check_eval_window(args: Namespace, eval_set: EvalSet, window: Window) -> None:
    has_generator = eval_set.generate_function_path or args.custom_generate_function_path
    if not has_generator and (args.eval_max_prompt_len or window.tokens) >= window.tokens:
        window.check_prompts(eval_set.prompts, f"evaluation set {eval_set.name!r}", "--eval-max-prompt-len")


def _check_text(prompts: Sequence[Prompt], source: str) -> None:
    for prompt in prompts:
        if not isinstance(prompt.content, str):
            raise UsageError(f"{source}, row {prompt.row}: the prompt is a list of messages; add --apply-chat-template")


def _check_graders(
    args: Namespace, prompts: Sequence[Prompt], source: str, rm_type: str | None, reads_dicts: bool
) -> None:
    thoughtless = None
    for prompt in prompts:
        try:
            name = grader_name(rm_type or rm_type_of(args, prompt.metadata))
            check_label(name, prompt.label, prompt.metadata)
            if name == "deepscaler" and thoughtless is None and _thinking_is_off(args, str(prompt.content)):
                thoughtless = prompt.row
            if name == "dapo" and not reads_dicts:
                raise UsageError("--rm-type dapo gives a dict, so it needs --reward-key score")
            if name == "remote_rm" and not args.rm_url:
                raise UsageError("--rm-type remote_rm needs --rm-url")
        except UsageError as error:
            raise UsageError(f"{source}, row {prompt.row}: {error}") from None
    if thoughtless is not None:
        logger.warning(
            "%s, row %d: thinking is off in the chat template, and --rm-type deepscaler scores 0 for a response "
            "without </think>; use --rm-type math",
            source,
            thoughtless,
        )


def _thinking_is_off(args: Namespace, prompt: str) -> bool:
    if prompt.rstrip().endswith("</think>"):
        return True
    asks_for_a_mark = "think>" in prompt or "###Response" in prompt
    return args.apply_chat_template and not asks_for_a_mark and "think>" not in str(tokenizer_of(args).chat_template)


def _warn_of_labels(args: Namespace, prompts: Sequence[Prompt], source: str) -> None:
    """Only a warning, since the user's generator may score its samples itself."""
    if args.rm_type and args.label_key and not args.custom_rm_path:
        try:
            _check_graders(args, prompts, source, None, reads_dicts=True)
        except UsageError as error:
            logger.warning("%s. The job will stop at the first such sample that has no reward yet", error)
