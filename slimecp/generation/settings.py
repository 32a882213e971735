"""Reads the typed records that generation takes out of the flat `args`."""

from argparse import Namespace
from typing import Any

from slimecp.config import EvalDataset
from slimecp.config.sections.distillation import TASK_REWARD, TEACHER_REWARD
from slimecp.config.sections.generation import SFT_ROLLOUT
from slimecp.data.documents import cut_documents
from slimecp.generation.evaluation import EvalSet
from slimecp.data.prompts import Prompt, PromptFile, is_plain_text, load_prompts
from slimecp.data.tokenizer import Tokenizer, checkpoint_tokenizer

_SUPERVISED = (SFT_ROLLOUT, "slimecp.generation.sft.generate_rollout")


def tokenizer_of(args: Namespace) -> Tokenizer:
    return checkpoint_tokenizer(args.hf_checkpoint, getattr(args, "trust_remote_code", False))


def load_training_prompts(args: Namespace, flag: str, path: str) -> list[Prompt]:
    file = PromptFile(
        flag=flag,
        path=path,
        input_key=args.input_key,
        label_key=args.label_key,
        metadata_key=args.metadata_key,
        tool_key=args.tool_key,
        apply_chat_template=args.apply_chat_template,
        template_kwargs=args.apply_chat_template_kwargs,
        max_tokens=args.rollout_max_prompt_len,
        documents=args.rollout_function_path in _SUPERVISED and not args.apply_chat_template,
    )
    prompts = load_prompts(file, lambda: tokenizer_of(args))
    if file.documents and file.max_tokens and is_plain_text(prompts):
        # Under a context limit, the prompt's leaves room for one generated token, which a document can use.
        limit = file.max_tokens + bool(args.rollout_max_context_len)
        return cut_documents(prompts, limit, tokenizer_of(args), f"{flag} {path}")
    return prompts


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
