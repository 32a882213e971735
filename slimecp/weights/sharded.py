"""Describes a rank's tensors to Megatron's distributed checkpoint format.

Everything is stored as rectangles of whole Hugging Face tensors. A checkpoint therefore knows nothing of the layout
that wrote it, and loads under any TP, PP, CP, DP or EP.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from slimecp.blocks.table import matrix_shape
from slimecp.errors import UsageError
from slimecp.weights.dcp_folder import read_metadata
from slimecp.weights.dcp_load import read_tiles
from slimecp.weights.shards import Shard


def rectangles(prefix: str, shard: Shard, values: torch.Tensor, start: int = 0) -> Iterator[ShardedTensor]:
    """`values` stands for the flattened parameter from `start` on. The rectangles are views of it."""
    values = values.detach().view(-1)
    for block in shard.blocks():
        origin = block.local_row * block.width
        position = max(start, origin)
        stop = min(start + len(values), origin + block.height * block.width)
        while position < stop:  # at most a partial row, whole rows, and another partial row
            row, column = divmod(position - origin, block.width)
            width = min(block.width - column, stop - position)
            height = (stop - position) // width if width == block.width else 1
            data = values[position - start :][: height * width].view(height, width)
            yield ShardedTensor(
                key=prefix + block.tensor.name,
                data=data,
                dtype=data.dtype,
                local_shape=(height, width),
                global_shape=matrix_shape(block.tensor.shape),
                global_offset=(block.row + row, block.column + column),
                axis_fragmentations=None,
            )
            position += height * width


def load_rectangles(folder: Path, wanted: Sequence[ShardedTensor]) -> None:
    """Fills them in place. Each rank reads alone, and only what it asks for."""
    stored = read_metadata(folder)
    for item in wanted:
        tensor = stored.get(item.key)
        if tensor is None or (mismatch := tensor.mismatch(item.global_shape)):
            raise UsageError(f"cannot load the checkpoint {folder}: {item.key} {mismatch if tensor else 'is missing'}")
        read_tiles(tensor.tiles(tensor.shape[0]), item.data, *item.global_offset)
