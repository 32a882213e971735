"""Resolves the evaluation sets from --eval-prompt-data or --eval-config."""

from typing import Any

from slimecp.config.job import Config
from slimecp.config.sections.generation import EvalDataset
from slimecp.config.set_files import checked_entry, file_entries, refuse_repeated_names
from slimecp.errors import UsageError

_FLAG_OF_KEY = {
    "input_key": "eval_input_key",
    "label_key": "eval_label_key",
    "tool_key": "eval_tool_key",
    "metadata_key": "metadata_key",
    "multimodal_keys": "multimodal_keys",
    "apply_chat_template": "apply_chat_template",
    "apply_chat_template_kwargs": "apply_chat_template_kwargs",
    "n_samples_per_eval_prompt": "n_samples_per_eval_prompt",
    "temperature": "eval_temperature",
    "top_p": "eval_top_p",
    "top_k": "eval_top_k",
    "max_response_len": "eval_max_response_len",
    "min_new_tokens": "eval_min_new_tokens",
    "stop": "rollout_stop",
    "stop_token_ids": "rollout_stop_token_ids",
}


def resolve_eval_sets(config: Config) -> tuple[EvalDataset, ...]:
    if path := config.eval.eval_config:
        where = f"--eval-config {path}"
        entries = file_entries(path, "--eval-config", "eval")
    else:
        where = "--eval-prompt-data"
        entries = _pair_entries(config.eval.eval_prompt_data or ())
    settings = vars(config.data) | vars(config.rollout) | vars(config.eval)
    from_flags = {key: settings[flag] for key, flag in _FLAG_OF_KEY.items()}
    datasets = tuple(
        EvalDataset(**from_flags | checked_entry(entry, EvalDataset, _FLAG_OF_KEY, where)) for entry in entries
    )
    refuse_repeated_names([dataset.name for dataset in datasets], where)
    return datasets


def _pair_entries(values: tuple[str, ...]) -> list[dict[str, Any]]:
    if len(values) == 1:
        values = ("aime", *values)  # slime's name for a lone path
    if len(values) % 2:
        raise UsageError(f"--eval-prompt-data takes NAME PATH pairs, but got {len(values)} values")
    return [{"name": name, "path": path} for name, path in zip(values[::2], values[1::2], strict=True)]
