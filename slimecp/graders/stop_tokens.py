"""Takes the stop token off a response. The generator keeps it, so that the text matches the tokens."""

import functools
import re
from argparse import Namespace

from slimecp.data.tokenizer import Tokenizer, checkpoint_tokenizer
from slimecp.errors import UsageError
from slimecp.sample import Sample, SampleStatus

# For callers that have the text alone. DeepSeek's bars are full-width.
_USUAL_MARK = re.compile(r"(?:<[|\uff5c][^<>|\uff5c\s]{1,40}[|\uff5c]>|</s>|<eos>|<end_of_turn>)\Z")


def without_end_marks(text: str) -> str:
    while mark := _USUAL_MARK.search(stripped := text.rstrip(), max(0, len(stripped) - 50)):
        text = text[: mark.start()]
    return text


def graded_text(args: Namespace, sample: Sample) -> str:
    """The response without the token or the stop text that ended it."""
    text = sample.response
    if sample.status is not SampleStatus.TRUNCATED:
        datasets = args.eval_datasets or ()
        stops = [*(args.rollout_stop or ()), *(stop for each in datasets for stop in each.stop or ())]
        stop_ids = {*(args.rollout_stop_token_ids or ())}
        stop_ids.update(token for each in datasets for token in each.stop_token_ids or ())
        if sample.response_length and sample.tokens and (tokenizer := _tokenizer(args)):
            last = int(sample.tokens[-1])
            if last in stop_ids or last in tokenizer.all_special_ids:
                stops.insert(0, tokenizer.decode([last]))
        text = text.removesuffix(next((stop for stop in stops if text.endswith(stop)), ""))
    return without_end_marks(text)


def _tokenizer(args: Namespace) -> Tokenizer | None:
    return args.hf_checkpoint and _if_it_has_one(args.hf_checkpoint, args.trust_remote_code)


@functools.cache
def _if_it_has_one(checkpoint: str, trust_remote_code: bool) -> Tokenizer | None:
    """A job with its own generator may run without tokenizer files."""
    try:
        return checkpoint_tokenizer(checkpoint, trust_remote_code)
    except UsageError:
        return None
