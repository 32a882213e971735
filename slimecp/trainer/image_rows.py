"""Where a micro-batch's images lie among the ranks' rows, and the rotary positions that they give all its tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slimecp.batch import TrainSequence
from slimecp.image_spans import ImageSpan
from slimecp.losses.responses import Response
from slimecp.ops import SequenceLayout
from slimecp.ops.local_blocks import upload


@dataclass(frozen=True)
class Stretch:
    """Consecutive tokens of one image that lie on one rank."""

    holder: int  # CP rank x cuts + cut
    row: int  # the first, among the holder's
    span: ImageSpan
    first: int  # among the image's tokens
    count: int


def has_images(responses: Sequence[Response]) -> bool:
    return any(response.sequence.image_spans for response in responses)


def image_stretches(responses: Sequence[Response], layout: SequenceLayout, cuts: int) -> Iterator[Stretch]:
    """Of all ranks. Sequence parallelism `cuts` a CP rank's rows. An image in a shared prefix is there once."""
    cut_rows, end = layout.local_tokens // cuts, 0
    for response, length, shared in zip(responses, layout.seq_lens, layout.shared, strict=True):
        origin, end = end - shared, end - shared + length  # the sample's token t is the stream's origin + t
        for span in response.sequence.image_spans:
            first = max(shared - span.start, 0)
            for cp_rank, row, left in layout.stretches(origin + span.start + first, origin + span.stop):
                while left:
                    cut, within = divmod(row, cut_rows)
                    count = min(left, cut_rows - within)
                    yield Stretch(cp_rank * cuts + cut, within, span, first, count)
                    row, first, left = row + count, first + count, left - count


def local_positions(
    responses: Sequence[Response], layout: SequenceLayout, device: torch.device, lag: int = 0
) -> Tensor | None:
    """[T, 3] for this rank's tokens, or None without images. With `lag`, each gets those of an earlier token."""
    if not has_images(responses):
        return None
    by_sample = [np.roll(grid_positions(response.sequence), lag, axis=0) for response in responses]
    return upload(layout.shard(torch.from_numpy(np.concatenate(by_sample))).numpy(), device)


def grid_positions(sequence: TrainSequence) -> NDArray[np.int32]:
    """Text at p is at (p, p, p). An image there adds its rows and columns, and counts as its longer side."""
    steps = np.ones(len(sequence.tokens), np.int32)
    positions = np.zeros((len(steps), 3), np.int32)
    for span in sequence.image_spans:
        steps[span.start : span.stop] = 0
        steps[span.stop - 1] = max(span.rows, span.columns)
        positions[span.start : span.stop, 1:] = np.indices((span.rows, span.columns)).reshape(2, -1).T
    positions += (steps.cumsum(dtype=np.int32) - steps)[:, None]
    return positions
