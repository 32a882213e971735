"""The `logits` of a user's own loss, and slime's function that reads them.

Tokens x vocabulary do not fit at long context. So the hook first gets a stand-in, which only
`get_log_probs_and_entropy` can read, and real logits only once it has shown that it needs them.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

_DESCRIBING = ("device", "dtype", "is_cuda", "ndim", "dim")
_CHANGING_NOTHING = ("float", "contiguous")


class LogitsNeeded(BaseException):
    """No `except Exception` in a hook may swallow it."""


class LogitsStandIn(Tensor):
    samples: tuple[Sequence[Tensor], list[int]]  # their tokens, and their responses' lengths
    scores: tuple[Tensor, Tensor]  # log-probs and entropies of the responses, end to end

    @classmethod
    def of(cls, tokens: Sequence[Tensor], lengths: Sequence[int], scores: tuple[Tensor, Tensor]) -> "LogitsStandIn":
        stand_in = torch.empty(1, 0, 0, device=scores[0].device).as_subclass(cls)
        stand_in.samples, stand_in.scores = (tuple(tokens), list(lengths)), scores
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if name in _CHANGING_NOTHING:
            return args[0]
        if name in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)
        raise LogitsNeeded(f"`{name}`")


def get_log_probs_and_entropy(
    logits: Tensor,
    *,
    args: Namespace,
    unconcat_tokens: Sequence[Tensor],
    total_lengths: Sequence[int],
    response_lengths: Sequence[int],
    with_entropy: bool = False,
    **rest: Any,
) -> tuple[Tensor, dict[str, list[Tensor]]]:
    """An empty tensor, and each whole response's `log_probs` and `entropy` at the rollout's temperature."""
    lengths = [int(length) for length in response_lengths]
    if isinstance(logits, LogitsStandIn):
        tokens, own_lengths = logits.samples
        pairs = zip(tokens, unconcat_tokens, strict=True)
        if lengths != own_lengths or not all(own is given or torch.equal(own, given) for own, given in pairs):
            raise LogitsNeeded("tokens or lengths other than the batch's")
        log_probs, entropy = (values.split(lengths) for values in logits.scores)
    else:
        log_probs, entropy = zip(*_scores(logits, args, unconcat_tokens, total_lengths, lengths), strict=True)
    found = {"log_probs": list(log_probs)} | ({"entropy": list(entropy)} if with_entropy else {})
    return torch.empty(0, device=logits.device), found


def _scores(
    logits: Tensor, args: Namespace, tokens: Sequence[Tensor], totals: Sequence[int], lengths: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    for sample, end, length in zip(tokens, accumulate(totals), lengths, strict=True):
        rows = gather_from_tensor_model_parallel_region(logits[0, end - length - 1 : end - 1])[:, : args.vocab_size]
        log_softmax = (rows.float() / args.rollout_temperature).log_softmax(-1)
        chosen = log_softmax.gather(1, sample[len(sample) - length :, None])[:, 0]
        yield chosen, -(log_softmax.exp() * log_softmax).sum(-1)
