"""Loads the functions that flags name, checks their signatures, and says which one failed."""

import functools
import inspect
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slimecp.errors import JobError, UsageError
from slimecp.hooks.imports import load_function
from slimecp.hooks.stacks import describe_exception
from slimecp.hooks.step import Step


@dataclass(frozen=True)
class _Contract:
    """How a hook is called."""

    positional: str
    keywords: str = ""
    may_be_async: bool = False

    def __str__(self) -> str:
        return f"({', '.join([*self.positional.split(), *(f'{name}=...' for name in self.keywords.split())])})"


_CONTRACTS = {
    "rollout_function_path": _Contract("args rollout_id data_source", "evaluation"),
    "eval_function_path": _Contract("args rollout_id data_source", "evaluation"),
    "data_source_path": _Contract("args"),
    "custom_generate_function_path": _Contract("args sample sampling_params", may_be_async=True),
    "rollout_sample_hook_path": _Contract("args sample", may_be_async=True),
    "custom_rm_path": _Contract("args sample_or_samples", may_be_async=True),
    "dynamic_sampling_filter_path": _Contract("args group"),
    "custom_async_data_buffer_path": _Contract("input"),
    "buffer_filter_path": _Contract("args rollout_id buffer num_samples"),
    "rollout_sample_filter_path": _Contract("args groups"),
    "rollout_all_samples_process_path": _Contract("args groups get_samples"),
    "custom_reward_post_process_path": _Contract("args samples"),
    "custom_convert_samples_to_train_data_path": _Contract("args samples"),
    "custom_rollout_log_function_path": _Contract("rollout_id args samples extra_metrics rollout_time"),
    "custom_eval_rollout_log_function_path": _Contract("rollout_id args data extra_metrics"),
    "custom_advantage_function_path": _Contract("args rollout_data"),
    "rollout_data_postprocess_path": _Contract("args rollout_id rollout_data"),
    "custom_tis_function_path": _Contract(
        "args", "pg_loss train_log_probs rollout_log_probs loss_masks total_lengths response_lengths"
    ),
    "custom_pg_loss_reducer_function_path": _Contract(
        "total_lengths response_lengths loss_masks calculate_per_token_loss"
    ),
    "custom_megatron_init_path": _Contract("args"),
    "custom_megatron_before_log_prob_hook_path": _Contract("args model store_prefix"),
    "custom_megatron_before_train_step_hook_path": _Contract("args rollout_id step_id model optimizer scheduler"),
    "custom_loss_function_path": _Contract("args batch logits sum_of_sample_mean"),
}
_SENT_IF_ACCEPTED = {
    "rollout_sample_hook_path": ("rollout_id", "evaluation"),
    "custom_generate_function_path": ("evaluation",),
}


@dataclass(frozen=True)
class Hook:
    name: str  # the flag and the path, for messages
    function: Callable[..., Any]
    optional_keywords: frozenset[str] = frozenset()  # those that this function takes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(*args, **kwargs)
        except (JobError, UsageError):
            raise
        except (Exception, SystemExit) as error:
            raise JobError(f"{self.name} failed: {describe_exception(error)}") from error

    def bind(self, *args: Any, **optional: Any) -> Step:
        keywords = {key: optional[key] for key in self.optional_keywords}
        return Step(self.name, functools.partial(self.function, *args, **keywords))


@functools.cache
def load_hook(key: str, path: str) -> Hook:
    """`key` is the flag's attribute name, such as `custom_rm_path`."""
    name = f"--{key.replace('_', '-')} {path}"
    try:
        function = load_function(path)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{name} cannot be imported: {_describe_import_failure(error)}") from None
    contract = _CONTRACTS[key]
    if not callable(function):
        raise UsageError(f"{name} is a {type(function).__name__}, not a function")
    if inspect.iscoroutinefunction(function) and not contract.may_be_async:
        raise UsageError(f"{name} must be a plain function, not `async def`")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # compiled functions may have none
        return Hook(name, function)
    optional = _accepted_keywords(key, function)
    try:
        signature.bind(*contract.positional.split(), **dict.fromkeys([*contract.keywords.split(), *optional]))
    except TypeError as error:
        raise UsageError(f"{name} is called with {contract}, but takes {signature}: {error}") from None
    return Hook(name, function, optional)


def configured_hook(args: Namespace, key: str) -> Hook | None:
    path = getattr(args, key)
    return load_hook(key, path) if path else None


def check_hooks(args: Namespace) -> None:
    """Imports every hook that a flag names, the trainer's too, so that none fails first inside a worker."""
    for key in _CONTRACTS:
        paths = getattr(args, key) or []
        for path in [paths] if isinstance(paths, str) else paths:
            load_hook(key, path)


def _describe_import_failure(error: BaseException) -> str:
    description = describe_exception(error)
    if isinstance(error, ImportError) and (error.name or "").startswith("slime."):
        return f"{description}\nslimecp serves the part of `slime` that docs/library.md lists"
    if isinstance(error, ModuleNotFoundError):
        return f"{description}\nPlugins are looked for in the working directory and on PYTHONPATH"
    return description


def _accepted_keywords(key: str, function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters
    # slime hands `evaluation` to a generator only by name, but to a sample hook through **kwargs too.
    takes_any = key == "rollout_sample_hook_path" and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return frozenset(name for name in _SENT_IF_ACCEPTED.get(key, ()) if takes_any or name in parameters)
