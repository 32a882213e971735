"""This rank's share of a micro-batch: its tokens, and which of them predict a response token."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from slimecp.losses.responses import Response
from slimecp.ops import SequenceLayout
from slimecp.ops.local_blocks import upload


@dataclass(frozen=True)
class LocalInputs:
    tokens: Tensor  # [T]
    rows: Tensor  # [N], the local tokens that are scored
    targets: Tensor  # [N], the token that each of them predicts
    slots: Tensor  # where each predicted token lies among the micro-batch's responses, end to end
    # For each slot, which of the N predictions it gets: samples share those within a shared prefix. None if one each.
    picks: Tensor | None = None
    layout: SequenceLayout = field(kw_only=True)


def local_inputs(
    responses: Sequence[Response],
    layout: SequenceLayout,
    device: torch.device,
    score_masked: bool = False,
    first_row: int = 0,
) -> LocalInputs:
    """A token is scored by the row before it, unless that lies before position `first_row` of its sample."""
    nothing = np.empty(0, np.int64)
    tokens = np.concatenate([nothing, *(each.sequence.tokens for each in responses)])
    ends = np.cumsum(layout.seq_lens)
    predicted = np.concatenate([nothing, *map(np.arange, ends - [len(each.mask) for each in responses], ends)])
    firsts = (ends - layout.seq_lens).astype(np.int64)
    starts = np.repeat(firsts, np.array([len(each.mask) for each in responses], np.int64))
    rows = np.where(predicted > starts + first_row, layout.local_rows(np.maximum(predicted - 1, starts)), -1)
    wanted = True if score_masked or not responses else np.concatenate([each.mask.numpy() for each in responses])
    slots = np.flatnonzero((rows >= 0) & wanted)
    columns = [rows[slots], tokens[predicted[slots]], slots]
    if layout.shares_prefixes:
        distinct, picks = np.unique(columns[0] << 32 | columns[1], return_inverse=True)
        columns = [*np.divmod(distinct, 1 << 32), slots, picks]
    own = layout.shard(torch.from_numpy(tokens)).numpy()
    return LocalInputs(*(upload(array, device) for array in (own, *columns)), layout=layout)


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
