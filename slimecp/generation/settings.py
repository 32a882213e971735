"""Reads the typed records that generation takes out of the flat `args`."""

from argparse import Namespace
from typing import Any

from slimecp.config import EvalDataset
from slimecp.config.sections.distillation import TASK_REWARD, TEACHER_REWARD
from slimecp.data.prompts import PromptFile, load_prompts
from slimecp.data.settings import tokenizer_of
from slimecp.generation.evaluation import EvalSet


def rollout_sampling_params(args: Namespace) -> dict[str, Any]:
    return {
        "temperature": args.rollout_temperature,
        "top_p": args.rollout_top_p,
        "top_k": args.rollout_top_k,
        "max_new_tokens": args.rollout_max_response_len,
        "stop": args.rollout_stop,
        "stop_token_ids": args.rollout_stop_token_ids,
        "skip_special_tokens": args.rollout_skip_special_tokens,
        "no_stop_trim": True,  # the text then matches the tokens, which keep the stop token
        "spaces_between_special_tokens": False,
    }


def load_eval_sets(args: Namespace) -> list[EvalSet]:
    return [load_eval_set(args, dataset) for dataset in args.eval_datasets]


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
