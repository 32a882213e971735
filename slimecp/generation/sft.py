"""Supervised training as a rollout function: the conversations or texts of the data file are the samples."""

import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from slimecp.data.documents import document_tokens
from slimecp.data.loss_masks import LossMasker, loses_reasoning
from slimecp.data.prompt_stream import PromptStream
from slimecp.data.prompts import Messages, Prompt, is_plain_text
from slimecp.data.settings import tokenizer_of
from slimecp.data.source import DataSource
from slimecp.errors import JobError, UsageError
from slimecp.hooks.args import complete_args
from slimecp.images import placeholders
from slimecp.images.decoding import image_threads
from slimecp.images.format import PAD, ImageFormat, job_format
from slimecp.images.samples import current_images, pictures_of, set_images
from slimecp.sample import Group, Sample, SampleStatus, flatten

logger = logging.getLogger(__name__)


def generate_rollout(
    args: Namespace, rollout_id: int, data_buffer: DataSource, evaluation: bool = False
) -> list[Group]:
    if evaluation:
        raise UsageError("the SFT rollout function cannot evaluate; give --val-data or --val-size")
    args = complete_args(args)
    groups = data_buffer.get_samples(args.rollout_batch_size)
    masker = _masker(args)
    for sample in flatten(groups):
        _tokenise(args, masker, sample, f"sample {sample.index}")
    _expand_images(args, list(flatten(groups)))
    return groups


def tokenise_conversations(args: Namespace, prompts: Sequence[Prompt], source: str) -> list[Sample]:
    stream, masker = PromptStream(prompts), _masker(args)
    samples = [_tokenise(args, masker, stream.next_group(1)[0], f"{source}, row {prompt.row}") for prompt in prompts]
    _expand_images(args, samples)
    return samples


def check_conversations(args: Namespace, prompts: Sequence[Prompt], source: str) -> None:
    """Renders every row, so that none can stop the job hours after its start."""
    if args.apply_chat_template:
        raise UsageError("--apply-chat-template must be left out for SFT, which renders whole conversations itself")
    if is_plain_text(prompts):
        logger.info("%s: %r is plain text, so every token is scored", source, args.input_key)
        tokenizer_of(args)
        return
    for prompt in prompts:
        roles = [] if isinstance(prompt.content, str) else [message["role"] for message in prompt.content]
        if "assistant" not in roles[1:]:
            raise UsageError(
                f"{source}, row {prompt.row}: for SFT, {args.input_key!r} (--input-key) must be a list of messages "
                "in which the assistant answers, or else plain text in every row"
            )
    masker, thoughtless = _masker(args), []
    for prompt in prompts:
        with _explaining_failure(args, f"{source}, row {prompt.row}"):
            messages = _messages(prompt.content)
            text, _ = masker.render(messages, prompt.tools)
            if prompt.images and text.count(PAD) != len(prompt.images):
                raise ValueError(f"the chat template shows {text.count(PAD)} of the {len(prompt.images)} images")
            if loses_reasoning(messages, text):
                thoughtless.append(prompt.row)
    if thoughtless:
        logger.warning(
            "%s: the chat template leaves out reasoning in %d rows, first row %d, so it is not trained on. A template "
            "that shows only the last answer's keeps every turn's under --loss-mask-type qwen3; one that shows none "
            "needs it inside the content, between <think> tags",
            source,
            len(thoughtless),
            thoughtless[0],
        )


def _masker(args: Namespace) -> LossMasker:
    return LossMasker(tokenizer_of(args), args.loss_mask_type, args.apply_chat_template_kwargs)


def _tokenise(args: Namespace, masker: LossMasker, sample: Sample, place: str) -> Sample:
    if isinstance(sample.prompt, str):
        sample.tokens = document_tokens(sample, tokenizer_of(args))
        sample.loss_mask = [1] * (len(sample.tokens) - 1)
    else:
        with _explaining_failure(args, place):
            sample.tokens, sample.loss_mask = masker.encode(sample.prompt, sample.metadata.get("tools"))
    sample.response_length = len(sample.loss_mask)
    sample.reward = 0
    sample.status = SampleStatus.COMPLETED
    return sample


def _expand_images(args: Namespace, samples: list[Sample]) -> None:
    if form := job_format(args):
        list(image_threads().map(partial(_expand, form), filter(pictures_of, samples)))


def _expand(form: ImageFormat, sample: Sample) -> None:
    """An image is never a target, even in the assistant's turn."""
    try:
        images = current_images(sample, form)
        counts = placeholders.repeats(sample.tokens, images, form.tower)
    except ValueError as error:
        raise JobError(f"sample {sample.index}: {error}") from None
    response = slice(len(counts) - sample.response_length, None)
    mask = np.where(np.equal(sample.tokens[response], form.marks.pad), 0, sample.loss_mask or [])
    sample.tokens, sample.loss_mask = np.repeat(sample.tokens, counts).tolist(), mask.repeat(counts[response]).tolist()
    sample.response_length = int(counts[response].sum())
    set_images(sample, images, form)


def _messages(content: str | Messages) -> Messages:
    if isinstance(content, str):
        raise ValueError("the prompt is text, not a list of messages")
    return content


@contextmanager
def _explaining_failure(args: Namespace, place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is a program, and may raise anything
        raise UsageError(f"{place}: --loss-mask-type {args.loss_mask_type} failed: {error}") from None
