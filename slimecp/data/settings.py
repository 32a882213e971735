"""Reads the tokenizer and the training prompts that the flat `args` name."""

from argparse import Namespace
from typing import Any

from slimecp.config.prompt_sets import FLAG_OF_KEY
from slimecp.config.sections.distillation import TASK_REWARD
from slimecp.config.sections.generation import SFT_ROLLOUT, PromptSet
from slimecp.data.documents import cut_documents
from slimecp.data.launch_prompts import as_at_launch
from slimecp.data.prompts import Prompt, PromptFile, is_plain_text, load_prompts
from slimecp.data.tokenizer import Tokenizer, checkpoint_tokenizer
from slimecp.images.format import job_sizes

_SUPERVISED = (SFT_ROLLOUT, "slimecp.generation.sft.generate_rollout")


def tokenizer_of(args: Namespace) -> Tokenizer:
    return checkpoint_tokenizer(args.hf_checkpoint, args.trust_remote_code)


def args_by_set(args: Namespace) -> list[Namespace]:
    """For each training set, `args` as a job with that set alone would have them."""

    def own(source: PromptSet) -> dict[str, Any]:
        given = {flag: value for key, flag in FLAG_OF_KEY.items() if (value := getattr(source, key)) is not None}
        return (
            given
            | {"prompt_data": source.path}
            | ({"custom_rm_path": None} if source.custom_rm_path == TASK_REWARD else {})
        )

    return [Namespace(**vars(args) | own(each)) for each in args.prompt_sets] or [args]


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
        image_sizes=job_sizes(args),
        multimodal_keys=args.multimodal_keys,
    )
    return as_at_launch(file, lambda: _load(args, file))


def _load(args: Namespace, file: PromptFile) -> list[Prompt]:
    prompts = load_prompts(file, lambda: tokenizer_of(args))
    if file.documents and file.max_tokens and is_plain_text(prompts):
        # Under a context limit, the prompt's leaves room for one generated token, which a document can use.
        limit = file.max_tokens + bool(args.rollout_max_context_len)
        return cut_documents(prompts, limit, tokenizer_of(args), f"{file.flag} {file.path}")
    return prompts
