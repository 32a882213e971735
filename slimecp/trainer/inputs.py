"""This rank's share of a micro-batch: its tokens, and which of them predict a response token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slimecp.losses.responses import Response
from slimecp.ops import SequenceLayout


@dataclass(frozen=True)
class LocalInputs:
    tokens: Tensor  # [T]
    rows: Tensor  # [N], the local tokens that are scored
    targets: Tensor  # [N], the token that each of them predicts
    slots: Tensor  # [N], where that token lies among the micro-batch's responses, end to end


def local_inputs(
    responses: Sequence[Response], layout: SequenceLayout, device: torch.device, score_masked: bool = False
) -> LocalInputs:
    stream = torch.from_numpy(np.concatenate([np.empty(0, np.int64), *(each.sequence.tokens for each in responses)]))
    slots = torch.zeros_like(stream)  # counted from 1, so that 0 marks padding and unscored tokens alike
    end, used = 0, 0
    for response in responses:
        end += len(response.sequence.tokens)
        length = len(response.mask)
        numbers = torch.arange(used + 1, used + length + 1)
        # A token is scored by the position before it.
        slots[end - length - 1 : end - 1] = numbers if score_masked else numbers * response.mask
        used += length
    tokens, targets, slots = layout.shard(torch.stack([stream, stream.roll(-1), slots], 1)).unbind(1)
    rows = slots.nonzero()[:, 0]
    return LocalInputs(*(tensor.to(device) for tensor in (tokens.contiguous(), rows, targets[rows], slots[rows] - 1)))


def local_column(responses: Sequence[Response], name: str, layout: SequenceLayout) -> Tensor | None:
    """A column cut like the tokens, [T, ...] on the host. None if no sequence has it.

    Rows that it does not cover are zero: padding, the prompt of a response column, and sequences without it.
    """
    columns = [response.sequence.column(name) for response in responses]
    example = next((values for values in columns if values is not None), None)
    if example is None:
        return None
    ends = np.cumsum([len(response.sequence.tokens) for response in responses])
    stream = np.zeros((ends[-1], *example.shape[1:]), example.dtype)
    for end, values in zip(ends, columns, strict=True):
        if values is not None:
            stream[end - len(values) : end] = values
    return layout.shard(torch.from_numpy(stream))
